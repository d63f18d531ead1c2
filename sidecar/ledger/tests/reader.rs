//! Reading a ledger that its pod may have damaged or replaced.
#![allow(clippy::unwrap_used)]

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use gpuslice_api::{Bytes, MAX_CARDS};
use gpuslice_ledger::{Kind, Ledger, Reader, Usage, create};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

fn fresh(folder: &Path, name: &str) -> PathBuf {
    let path = folder.join(name);
    create(&path).unwrap();
    path
}

fn writable(path: &Path) -> File {
    File::options().write(true).open(path).unwrap()
}

#[test]
fn a_copy_says_what_the_ledger_does_and_nothing_of_the_one_before() {
    let folder = tempfile::tempdir().unwrap();
    let (busy, empty) = (fresh(folder.path(), "busy"), fresh(folder.path(), "empty"));
    let ledger = Ledger::open(&busy).unwrap();
    let slot = ledger.join("serve").unwrap();
    assert!(slot.try_charge(1, Bytes::new(700), Bytes::new(1000)));
    slot.describe_kind(1, Kind::Context, Bytes::new(500));
    ledger.count_refusal();

    let mut reader = Reader::default();
    let copy = reader.read(&busy, 2).unwrap();
    let [used, context] = [700, 500].map(Bytes::new);
    assert_eq!(copy.cards, [Usage::default(), Usage { used, peak: used, context, ..Usage::default() }]);
    assert_eq!(
        (copy.counters.refusals, copy.snapshot.processes.last().unwrap().command.as_str()),
        (1, "serve")
    );
    let next = reader.read(&empty, 2).unwrap();
    assert_eq!(
        (next.cards, next.counters.refusals, next.snapshot.processes.len()),
        (vec![Usage::default(); 2], 0, 0)
    );
}

#[test]
fn whatever_else_is_in_its_place_is_refused_at_once() {
    let folder = tempfile::tempdir().unwrap();
    let place = |name| folder.path().join(name);
    symlink(fresh(folder.path(), "neighbour"), place("link")).unwrap();
    assert!(Command::new("mkfifo").arg(place("pipe")).status().unwrap().success());
    fs::create_dir(place("folder")).unwrap();
    writable(&fresh(folder.path(), "cut")).set_len(5000).unwrap();
    writable(&fresh(folder.path(), "huge")).set_len(1 << 40).unwrap();
    writable(&fresh(folder.path(), "overwritten")).write_all_at(b"other", 0).unwrap();

    let mut reader = Reader::default();
    for (name, cause) in [
        ("link", "not a plain file"),
        ("pipe", "not a plain file"),
        ("folder", "not a plain file"),
        ("cut", "is 5000 bytes long"),
        ("huge", "is 1099511627776 bytes long"),
        ("overwritten", "is corrupt"),
        ("missing", "No such file"),
    ] {
        let error = reader.read(&place(name), 1).unwrap_err().to_string();
        assert!(error.contains(cause), "{name}: {error}");
    }
}

#[test]
fn any_bytes_after_the_header_can_be_read() {
    let folder = tempfile::tempdir().unwrap();
    let path = fresh(folder.path(), "ledger");
    let (length, reader) =
        (fs::metadata(&path).unwrap().len() as usize, std::cell::RefCell::new(Reader::default()));
    let config = ProptestConfig {
        cases: 12,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    // One word throughout makes every slot's generation match its life, so that all of them are read.
    let words = prop_oneof![Just(u32::MAX), Just(1024), any::<u32>()];
    let outcome = TestRunner::new(config).run(&words, |word| {
        writable(&path).write_all_at(&word.to_le_bytes().repeat((length - 64) / 4), 64).unwrap();
        prop_assert_eq!(reader.borrow_mut().read(&path, MAX_CARDS).unwrap().cards.len(), MAX_CARDS);
        Ok(())
    });
    outcome.unwrap();
}

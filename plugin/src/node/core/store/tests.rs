use std::os::unix::fs::MetadataExt;

use gpuslice_api::CardUuid;
use tempfile::TempDir;

use super::*;

const SLICE: Bytes = Bytes::mib(256);

pub fn open(root: &TempDir) -> Store {
    open_as(root, "build")
}

fn open_as(root: &TempDir, build: &str) -> Store {
    Store::open(&root.path().join("tmpfs"), &root.path().join("disk"), Path::new(build), SLICE).unwrap()
}

/// Grants one slice of this card.
pub fn create(store: &mut Store, card: u8) -> PathBuf {
    let slices: Ids = [slice::id(CardUuid([card; 16]), 0)].into();
    store.create(&Grant::new(slice::shares(&slices, SLICE).unwrap()).unwrap(), slices).unwrap()
}

/// An entry with no files. Each character is an id.
pub fn entry(folder: &str, slices: &str, tokens: &str) -> Entry {
    let pairing = Pairing::new(0, ids(slices));
    let grant = Grant::new(vec![gpuslice_api::CardGrant { uuid: CardUuid([0; 16]), bytes: SLICE }]).unwrap();
    let mut entry = Entry { folder: folder.into(), pairing, grant, pod: None, held: false };
    entry.pairing.tokens = ids(tokens);
    entry
}

pub fn ids(text: &str) -> Ids {
    text.chars().map(String::from).collect()
}

fn folders(store: &Store) -> Vec<&PathBuf> {
    store.entries().iter().map(|entry| &entry.folder).collect()
}

#[test]
fn the_same_slices_get_a_fresh_folder_that_any_user_can_use() {
    let root = tempfile::tempdir().unwrap();
    let mut store = open(&root);
    let (first, second) = (create(&mut store, 0), create(&mut store, 0));
    assert_ne!(first, second);
    let folder = Folder::at(second);
    let paths = [folder.grant_dir(), folder.grant_file(), folder.shared_dir(), folder.ledger_file()];
    assert_eq!(paths.map(|path| fs::metadata(path).unwrap().mode() & 0o7777), [0o755, 0o444, 0o1777, 0o666]);
}

#[test]
fn a_restart_between_slices_and_tokens_keeps_them_together() {
    let root = tempfile::tempdir().unwrap();
    let folders = [0, 1, 2, 3].map(|card| create(&mut open(&root), card));
    let (folder, grant) = open(&root).pair(ids("t")).unwrap();
    assert_eq!((&folder, grant.cards()[0].uuid), (&folders[3], CardUuid([3; 16])));
    assert_eq!(open(&root).entries()[3].pairing.tokens, ids("t"));
}

#[test]
fn a_token_before_any_slices_is_refused() {
    let error = open(&tempfile::tempdir().unwrap()).pair(ids("t")).unwrap_err().to_string();
    assert!(error.contains("use the annotation gpuslice.io/memory"), "{error}");
}

#[test]
fn a_half_made_folder_is_removed_and_a_newer_builds_is_kept() {
    let root = tempfile::tempdir().unwrap();
    let mut store = open(&root);
    let (half_made, newer) = (create(&mut store, 0), create(&mut store, 1));
    fs::remove_file(half_made.join(PAIRING_FILE)).unwrap();
    fs::write(newer.join(PAIRING_FILE), r#"{"version":2}"#).unwrap();
    assert!(open(&root).entries().is_empty());
    assert_eq!((half_made.exists(), newer.exists()), (false, true));
}

#[test]
fn a_reboot_brings_back_the_folders_that_were_not_removed() {
    let root = tempfile::tempdir().unwrap();
    let mut store = open(&root);
    let (ended, running) = (create(&mut store, 0), create(&mut store, 1));
    let (_, grant) = store.pair(ids("t")).unwrap();
    store.remove(&ended).unwrap();
    fs::remove_dir_all(root.path().join("tmpfs")).unwrap();

    let store = open(&root);
    assert_eq!(folders(&store), [&running]);
    assert_eq!((&store.entries()[0].grant, &store.entries()[0].pairing.tokens), (&grant, &ids("t")));
    assert!(Folder::at(running).ledger_file().is_file());
}

#[test]
fn the_copies_catch_up_with_a_build_that_kept_none() {
    let root = tempfile::tempdir().unwrap();
    let mut store = open(&root);
    let (removed_by_it, made_by_it) = (create(&mut store, 0), create(&mut store, 1));
    fs::remove_dir_all(removed_by_it).unwrap();
    fs::remove_file(store.copy_of(&store.entries()[1])).unwrap();
    assert_eq!(folders(&open(&root)), [&made_by_it]);
    fs::remove_dir_all(root.path().join("tmpfs")).unwrap();
    assert_eq!(folders(&open(&root)), [&made_by_it]);
}

/// Makes the newest pairing and its copy as the first release wrote them.
fn strip(store: &mut Store) {
    let mut entry = store.entries().last().unwrap().clone();
    (entry.pairing.cards, entry.pairing.builds) = Default::default();
    store.replace(entry).unwrap();
}

#[test]
fn a_reboot_keeps_a_grants_order_also_if_an_earlier_build_made_it() {
    for is_earlier in [false, true] {
        let root = tempfile::tempdir().unwrap();
        let slices: Ids = [1, 2].map(|card| slice::id(CardUuid([card; 16]), 0)).into();
        let grant = Grant::new(slice::shares(&slices, SLICE).unwrap().into_iter().rev().collect()).unwrap();
        let mut store = open(&root);
        store.create(&grant, slices).unwrap();
        if is_earlier {
            strip(&mut store);
            open(&root);
        }
        fs::remove_dir_all(root.path().join("tmpfs")).unwrap();
        assert_eq!(open(&root).entries()[0].grant, grant);
    }
}

#[test]
fn a_build_is_in_use_while_any_container_of_a_pod_may_mount_it() {
    let root = tempfile::tempdir().unwrap();
    let folder = create(&mut open_as(&root, "a"), 0);
    open_as(&root, "b").pair(ids("t")).unwrap();
    let mut store = open_as(&root, "c");
    assert_eq!(store.builds_in_use(), Some(ids("abc")));
    store.remove(&folder).unwrap();
    assert_eq!(store.builds_in_use(), Some(ids("c")));

    create(&mut store, 0);
    strip(&mut store);
    store.pair(ids("t")).unwrap();
    assert_eq!(store.builds_in_use(), None);
}

//! Deleting what a pod left in its folder, however much and however deep.
//!
//! `remove_dir_all` takes a stack frame, a buffer and a descriptor for each level, so a pod could end the
//! plugin with nested folders. Here each folder is first moved to the top, where no pod can reach it.

use std::path::Path;
use std::{fs, io};

/// Moves `folder` into `trash`, which is on the same file system. If it is gone already, so much the better.
pub fn discard(folder: &Path, trash: &Path) -> io::Result<()> {
    let named = tempfile::Builder::new().rand_bytes(16).disable_cleanup(true).make_in(trash, |place| {
        fs::rename(folder, place).or_else(|error| if folder.exists() { Err(error) } else { Ok(()) })
    });
    named.map(drop)
}

/// Deletes all that is in `trash`. It follows no link.
pub fn empty(trash: &Path) -> io::Result<()> {
    loop {
        let (mut removed, mut outcome) = (false, Ok(()));
        for entry in fs::read_dir(trash)? {
            outcome = outcome.and(entry.and_then(|entry| unpack(&entry, trash)).inspect(|()| removed = true));
        }
        if !removed {
            return outcome;
        }
    }
}

/// Removes one thing at the top, and leaves the folders that were in it at the top.
fn unpack(top: &fs::DirEntry, trash: &Path) -> io::Result<()> {
    if !top.file_type()?.is_dir() {
        return fs::remove_file(top.path());
    }
    for entry in fs::read_dir(top.path())? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            discard(&entry.path(), trash)
        } else {
            fs::remove_file(entry.path())
        }?;
    }
    fs::remove_dir(top.path())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn folders_nested_past_any_path_length_go_and_what_links_point_to_stays() {
        let root = tempfile::tempdir().unwrap();
        let [trash, pod, outer, kept] = ["trash", "pod", "outer", "kept"].map(|name| root.path().join(name));
        [&trash, &pod, &kept].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
        fs::write(kept.join("file"), "").unwrap();
        symlink(&kept, pod.join("link")).unwrap();
        for _ in 0..3000 {
            fs::create_dir(&outer).unwrap();
            fs::rename(&pod, outer.join("inner")).unwrap();
            fs::rename(&outer, &pod).unwrap();
        }
        discard(&pod, &trash).unwrap();
        empty(&trash).unwrap();
        assert_eq!((pod.exists(), fs::read_dir(trash).unwrap().count()), (false, 0));
        assert!(kept.join("file").exists());
    }
}

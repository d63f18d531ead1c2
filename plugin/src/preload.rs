//! `gpuslice-plugin preload`: joins our `/etc/ld.so.preload` with those that other tools mount.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;
use gpuslice_api::Folder;

/// For each file in `theirs`, writes one of the same name in `joined` that names the shim first.
pub fn join(theirs: &Path, joined: &Path) -> anyhow::Result<()> {
    for entry in fs::read_dir(theirs).with_context(|| format!("cannot list {}", theirs.display()))? {
        let entry = entry?;
        let text = fs::read(entry.path()).with_context(|| {
            format!("cannot read what container {:?} mounts at /etc/ld.so.preload", entry.file_name())
        })?;
        let file = joined.join(entry.file_name());
        fs::write(&file, [Folder::preload_line().into_bytes(), text].concat())
            .and_then(|()| fs::set_permissions(&file, fs::Permissions::from_mode(0o644)))
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_libraries_are_named_once_however_often_it_runs() {
        let [theirs, joined] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        fs::write(theirs.path().join("app"), "/opt/tracer.so").unwrap();
        (0..2).for_each(|_| join(theirs.path(), joined.path()).unwrap());
        let text = fs::read_to_string(joined.path().join("app")).unwrap();
        assert_eq!(text, "/run/gpuslice/lib/libgpuslice.so\n/opt/tracer.so");
    }
}

//! Copies the shim and the `gpuslice` binary to the host, where the kubelet can mount them from.
//!
//! Running pods have the shim mapped, and their containers restart with the paths that they were first
//! given. So each build has a folder named after its content, and no file in it is ever replaced.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use gpuslice_api::names::SHIM_FILE;
use ring::digest;

use super::files;
use crate::layout::{Part, preload_line};

/// Installs the build under `prefix` in `builds`, and returns its folder.
pub fn install(prefix: &Path, builds: &Path) -> anyhow::Result<PathBuf> {
    let root = Path::new("");
    let shipped = |place: PathBuf| {
        let source = prefix.join(&place);
        let content = fs::read(&source).with_context(|| format!("cannot read {}", source.display()))?;
        anyhow::Ok((place, content, 0o555))
    };
    let contents = [
        shipped(Part::Libraries.under(root).join(SHIM_FILE))?,
        shipped(Part::Binary.under(root))?,
        (Part::Preload.under(root), preload_line().into_bytes(), 0o444),
    ];
    let build = builds.join(version(contents.iter().map(|(_, content, _)| content.as_slice())));
    for (place, content, mode) in &contents {
        let path = build.join(place);
        if !path.is_file() {
            files::folder(path.parent().unwrap_or(&build), 0o755)
                .and_then(|()| files::write(&path, content, *mode))
                .with_context(|| format!("cannot install {}", path.display()))?;
        }
    }
    Ok(build)
}

fn version<'a>(contents: impl Iterator<Item = &'a [u8]>) -> String {
    let mut hash = digest::Context::new(&digest::SHA256);
    for content in contents {
        hash.update(&content.len().to_le_bytes());
        hash.update(content);
    }
    hash.finish().as_ref().iter().take(8).map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn install_shim(shim: &str, builds: &Path) -> PathBuf {
        let prefix = tempfile::tempdir().unwrap();
        for (folder, file, content) in [("lib", SHIM_FILE, shim), ("bin", "gpuslice", "binary")] {
            fs::create_dir(prefix.path().join(folder)).unwrap();
            fs::write(prefix.path().join(folder).join(file), content).unwrap();
        }
        install(prefix.path(), builds).unwrap()
    }

    #[test]
    fn neither_a_restart_nor_an_upgrade_touches_an_installed_shim() {
        let builds = tempfile::tempdir().unwrap();
        let old = install_shim("old", builds.path());
        let shim = old.join("lib/libgpuslice.so");
        let inode = fs::metadata(&shim).unwrap().ino();

        assert_eq!(install_shim("old", builds.path()), old);
        let new = install_shim("new", builds.path());

        assert_eq!(fs::metadata(&shim).unwrap().ino(), inode);
        assert_eq!(fs::read_to_string(shim).unwrap(), "old");
        assert_eq!(fs::read_to_string(new.join("lib/libgpuslice.so")).unwrap(), "new");
        assert_eq!(
            fs::read_to_string(new.join("ld.so.preload")).unwrap(),
            "/run/gpuslice/lib/libgpuslice.so\n"
        );
    }
}

//! Lets confined containers use what the plugin mounts in them. The kubelet relabels volumes, but not these.

use std::path::Path;
use std::{fs, io};

use rustix::fs::{XattrFlags, lgetxattr, lsetxattr};

const ATTRIBUTE: &str = "security.selinux";
/// Any container may use such a file, and only its own pod has it mounted. A new file takes its folder's type.
const SHARED: &[u8] = b"system_u:object_r:container_file_t:s0";

/// Labels `folder`, and what is in it down to `depth` levels. On a host without SELinux it does nothing.
pub fn share(folder: &Path, depth: usize) {
    if let Err(error) = relabel(folder, depth, ATTRIBUTE) {
        tracing::warn!(
            "cannot label {} for containers: {error}; where SELinux is enforced, set the chart's node.seLinuxType",
            folder.display()
        );
    }
}

fn relabel(path: &Path, depth: usize, attribute: &str) -> io::Result<()> {
    if lgetxattr(path, attribute, &mut [0; 0]).is_err() {
        return Ok(());
    }
    lsetxattr(path, attribute, SHARED, XattrFlags::empty())?;
    if depth > 0 && path.symlink_metadata()?.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| relabel(&entry?.path(), depth - 1, attribute))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Anyone may set this one, on any kernel.
    const STAND_IN: &str = "user.selinux";

    #[test]
    fn labels_are_replaced_to_the_depth_and_none_is_added() {
        // Beside the test's program, since an older tmpfs has no such attributes.
        let root = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        let paths = ["", "pods", "pods/pod", "plain"].map(|name| root.path().join(name));
        paths.iter().for_each(|path| fs::create_dir_all(path).unwrap());
        paths[..3].iter().for_each(|path| lsetxattr(path, STAND_IN, b"host", XattrFlags::empty()).unwrap());
        relabel(root.path(), 1, STAND_IN).unwrap();
        let labels = paths.map(|path| {
            let mut label = [0; 64];
            lgetxattr(path, STAND_IN, &mut label).ok().map(|length| label[..length].to_vec())
        });
        assert_eq!(labels, [Some(SHARED.into()), Some(SHARED.into()), Some(b"host".into()), None]);
    }
}

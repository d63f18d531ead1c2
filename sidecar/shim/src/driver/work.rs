//! Which functions queue work on a card or wait for it, and which of their arguments say where and how much.

use super::table::Function;

/// What a function does with a card's time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// It only waits for work to end.
    Wait,
    Queue(Work),
}

/// Work that a function queues. The numbers count arguments from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// The kernel, then its grid, and the stream as the ninth.
    Kernel,
    /// A `CUlaunchConfig`, which has the grid and the stream, and then the kernel.
    ConfiguredKernel,
    /// The graph, then the stream.
    Graph,
    /// A copy, a set, or an old form of launch. With no `stream` it goes to the default one.
    Other { stream: Option<u8>, size: Option<u8>, may_wait: bool },
    /// It names its streams where we do not look.
    Elsewhere,
}

impl Use {
    pub fn of(function: Function) -> Option<Self> {
        let name = function.base_name().strip_prefix(b"cu")?;
        let is_second = function.name().to_bytes().windows(3).any(|part| part == b"_v2");
        let stem = name.strip_suffix(b"Async").unwrap_or(name);
        // How many arguments come before the stream, and which of them grows with the work.
        let (stream, size) = match stem {
            b"CtxSynchronize" | b"EventSynchronize" | b"StreamSynchronize" => return Some(Self::Wait),
            b"LaunchKernel" | b"LaunchCooperativeKernel" => return Some(Self::Queue(Work::Kernel)),
            b"LaunchKernelEx" => return Some(Self::Queue(Work::ConfiguredKernel)),
            b"GraphLaunch" => return Some(Self::Queue(Work::Graph)),
            b"LaunchCooperativeKernelMultiDevice" => return Some(Self::Queue(Work::Elsewhere)),
            b"Launch" | b"LaunchGrid" => (3, Some(0)),
            b"Memcpy" | b"MemcpyHtoD" | b"MemcpyDtoH" | b"MemcpyDtoD" => (3, Some(2)),
            b"MemcpyHtoA" | b"MemcpyAtoH" | b"MemcpyDtoA" | b"MemcpyAtoD" => (4, Some(3)),
            b"MemcpyPeer" | b"MemcpyAtoA" => (5, Some(4)),
            b"Memcpy2D" | b"Memcpy2DUnaligned" | b"Memcpy3D" | b"Memcpy3DPeer" => (1, None),
            b"MemcpyWithAttributes" => (4, Some(2)),
            b"Memcpy3DWithAttributes" => (2, None),
            b"MemcpyBatch" => (if is_second { 7 } else { 8 }, Some(3)),
            b"Memcpy3DBatch" => (if is_second { 3 } else { 4 }, Some(0)),
            b"MemPrefetch" => (if is_second { 4 } else { 3 }, Some(1)),
            b"MemPrefetchBatch" | b"MemDiscardAndPrefetchBatch" => (7, Some(2)),
            b"MemsetD8" | b"MemsetD16" | b"MemsetD32" => (3, Some(2)),
            b"MemsetD2D8" | b"MemsetD2D16" | b"MemsetD2D32" => (5, Some(4)),
            _ => return None,
        };
        let stream = (stem != name).then_some(stream);
        let may_wait = stem.ends_with(b"toH") || (stream.is_none() && stem.starts_with(b"Memcpy"));
        Some(Self::Queue(Work::Other { stream, size, may_wait }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::arch::REGISTER_WORDS;

    #[test]
    fn every_launch_copy_and_set_is_work_whose_stream_is_among_its_arguments() {
        for function in Function::known() {
            let name = function.name().to_str().unwrap();
            let starts = ["cuLaunch", "cuGraphLaunch", "cuMemcpy", "cuMemset", "cuMemPrefetch"];
            if starts.iter().any(|start| name.starts_with(start)) && !name.contains("HostFunc") {
                let Some(Use::Queue(work)) = Use::of(function) else { panic!("{name} is not held") };
                if let Work::Other { stream: Some(at), .. } = work {
                    let words = usize::from(at) + 1;
                    assert_eq!(words.saturating_sub(REGISTER_WORDS), function.stack_words(), "{name}");
                }
            }
        }
    }
}

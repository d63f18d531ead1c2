//! Graphs with allocation nodes, which take their memory when they are uploaded or launched.

use std::sync::atomic::Ordering::Relaxed;

use gpuslice_api::Bytes;

use super::call::{Call, Pointer};
use super::pools::try_after_trim;
use crate::accounting::Reservation;
use crate::accounting::{self, Accounting};
use crate::agent;
use crate::driver::cuda::{self, Device, GraphAllocation, Handle, POOL_CHUNK, Stream};
use crate::driver::status::Result;

type Needs = Vec<(Device, Bytes)>;

/// How `CUDA_GRAPH_INSTANTIATE_PARAMS` begins.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Instantiation {
    flags: u64,
    upload_stream: Stream,
}

/// The most that a graph's launch takes on each device.
fn needs_of(graph: Handle) -> Needs {
    let allocations = cuda::graph_allocations(graph).unwrap_or_default();
    let mut devices: Vec<Device> = Vec::new();
    for device in allocations.iter().filter_map(|node| node.location.device()) {
        if !devices.contains(&device) {
            devices.push(device);
        }
    }
    let on = |device| allocations.iter().filter(move |node| node.location.device() == Some(device));
    devices.into_iter().map(|device| (device, footprint(on(device)))).collect()
}

/// Nodes that do not live at the same time share addresses, so the chunks that they touch are counted.
/// The driver may take one more.
fn footprint<'a>(nodes: impl Iterator<Item = &'a GraphAllocation>) -> Bytes {
    let chunks = |node: &GraphAllocation| {
        (node.address / POOL_CHUNK.get(), (Bytes::new(node.address) + node.bytes).units(POOL_CHUNK))
    };
    let mut spans: Vec<(u64, u64)> = nodes.map(chunks).collect();
    spans.sort_unstable();
    let (count, _) = spans.into_iter().fold((1, 0), |(count, covered), (start, end)| {
        (count + end.saturating_sub(start.max(covered)), end.max(covered))
    });
    POOL_CHUNK.times(count)
}

fn remember(accounting: &Accounting, executable: Handle, needs: Needs) {
    let mut books = accounting.books();
    books.last_graph.take_if(|(last, _)| *last == executable);
    if needs.is_empty() {
        books.graphs.remove(&executable);
    } else {
        accounting.meter.graph_memory.store(true, Relaxed);
        books.graphs.insert(executable, needs);
    }
}

pub fn instantiate(call: &Call, out: Pointer<Handle>, graph: Handle) -> Result {
    let accounting = agent::attached()?;
    call.forward()?;
    remember(accounting, out.read().unwrap_or_default(), needs_of(graph));
    Ok(())
}

pub fn instantiate_with(
    call: &Call,
    out: Pointer<Handle>,
    graph: Handle,
    how: Pointer<Instantiation>,
) -> Result {
    const UPLOAD: u64 = 2;
    let Some(how) = how.read().filter(|how| how.flags & UPLOAD != 0) else {
        return instantiate(call, out, graph);
    };
    let (accounting, needs) = (agent::attached()?, needs_of(graph));
    accounting.meter.graph_memory.fetch_or(!needs.is_empty(), Relaxed);
    with_room(accounting, call, &needs, how.upload_stream.as_seen_by(call.function()), false)?;
    remember(accounting, out.read().unwrap_or_default(), needs);
    Ok(())
}

pub fn update(call: &Call, executable: Handle, graph: Handle) -> Result {
    let accounting = agent::attached()?;
    call.forward().map(|()| remember(accounting, executable, needs_of(graph)))
}

pub fn destroy(call: &Call, executable: Handle) -> Result {
    if let Some(accounting) = accounting::get() {
        remember(accounting, executable, Needs::new());
    }
    call.forward()
}

/// `cuGraphLaunch` and `cuGraphUpload`.
pub fn launch(call: &Call, executable: Handle, stream: Stream) -> Result {
    let Some(accounting) = accounting::get().filter(|accounting| accounting.meter.graph_memory.load(Relaxed))
    else {
        return call.forward();
    };
    let (needs, again) = {
        let books = accounting.books();
        (books.graphs.get(&executable).cloned(), books.last_graph == Some((executable, stream)))
    };
    let Some(needs) = needs else { return call.forward() };
    with_room(accounting, call, &needs, stream, again)?;
    accounting.books().last_graph = Some((executable, stream));
    Ok(())
}

/// Makes the call with room for `needs`. A graph that is launched `again` still has its memory.
fn with_room(accounting: &Accounting, call: &Call, needs: &Needs, stream: Stream, again: bool) -> Result {
    let reserve = |&(device, bytes): &(Device, Bytes)| {
        let (card, bytes) = (accounting.cards.get(device)?, if again { Bytes::ZERO } else { bytes });
        try_after_trim(accounting, card, bytes, stream).map_or_else(|| accounting.reserve(card, bytes), Ok)
    };
    let reservations = needs.iter().map(reserve).collect::<Result<Vec<_>>>()?;
    call.forward()?;
    reservations.into_iter().for_each(Reservation::commit_to_pools);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The addresses, and the 352 MiB that the launch took, are from an H100 with driver 580.
    #[test]
    fn the_footprint_matches_a_real_launch() {
        let node = |address, bytes| GraphAllocation { location: cuda::Location::default(), address, bytes };
        let nodes = [
            node(0x2a_9a00_0000, Bytes::mib(100)),
            node(0x2a_a040_0000, Bytes::mib(200)),
            node(0x2a_9a00_0000, Bytes::new(1000)),
        ];
        assert_eq!(footprint(nodes.iter()), Bytes::mib(352));
    }
}

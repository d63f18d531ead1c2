//! Executable graphs: instantiating, uploading and launching them.

use std::collections::BTreeMap;
use std::rc::Rc;

use simulator_cards::ffi::Out;

use super::Work;
use super::graph::Allocation;
use super::stream::StreamArg;
use crate::driver::{Driver, Handle, answer, with};
use crate::error::{Error, Result, require};
use crate::memory::block::Block;
use crate::memory::extent::PAGE;
use crate::memory::graph_pool::Lease;
use crate::memory::region::Origin;

const AUTO_FREE: u64 = 1;
const UPLOAD: u64 = 2;

#[derive(Clone)]
pub struct Exec {
    pub context: Handle,
    work: Rc<[Work]>,
    auto_free: bool,
}

/// A `CUDA_GRAPH_INSTANTIATE_PARAMS`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Parameters {
    flags: u64,
    upload_stream: StreamArg,
    failed_node: Handle,
    result: u32,
}

impl Exec {
    /// The allocations, one for each address.
    fn allocations(&self) -> BTreeMap<u64, &Allocation> {
        let allocations = self.work.iter().filter_map(|work| match work {
            Work::Allocate(allocation) => Some((allocation.span.start, allocation)),
            _ => None,
        });
        allocations.collect()
    }
}

impl Driver {
    fn instantiate(&mut self, graph: Handle, flags: u64) -> Result<Handle> {
        let work = self.graphs.flatten(graph)?.into();
        let context = self.current()?;
        context.graph_memory.resize(PAGE)?;
        let exec = Exec { context: context.handle, work, auto_free: flags & AUTO_FREE != 0 };
        Ok(self.execs.add(exec))
    }

    fn exec(&self, exec: Handle) -> Result<Exec> {
        self.execs.get(&exec).cloned().ok_or(Error::InvalidValue)
    }

    fn is_live(&self, exec: &Exec) -> bool {
        exec.allocations().keys().any(|address| self.regions.0.contains_key(address))
    }

    /// Takes the graph's footprint on each card that it allocates on.
    fn lease(&mut self, exec: &Exec) -> Result<BTreeMap<usize, Rc<Lease>>> {
        let mut footprints = BTreeMap::new();
        for allocation in exec.allocations().values() {
            let card = allocation.pool.placement.card()?;
            footprints.entry(card.index).or_insert((card, 0)).1 += allocation.room;
        }
        let leases = footprints.into_iter();
        leases
            .map(|(index, (card, bytes))| Ok((index, Rc::new(self.graph_pools[index].lease(card, bytes)?))))
            .collect()
    }

    fn upload(&mut self, exec: Handle, stream: StreamArg) -> Result {
        self.stream(stream)?;
        let exec = self.exec(exec)?;
        if self.is_live(&exec) { Ok(()) } else { self.lease(&exec).map(drop) }
    }

    fn launch_graph(&mut self, exec: Handle, stream: StreamArg) -> Result {
        self.observe(stream)?;
        let (stream, exec) = (self.stream(stream)?, self.exec(exec)?);
        if exec.auto_free {
            exec.allocations().keys().for_each(|address| _ = self.regions.0.remove(address));
        }
        require(!self.is_live(&exec))?;
        let leases = self.lease(&exec)?;
        for work in exec.work.iter() {
            if let Work::Allocate(Allocation { pool, size, span, .. }) = work {
                let card = pool.placement.card()?;
                let origin = Origin::Graph { _lease: leases[&card.index].clone(), _span: span.clone() };
                self.regions.add(span.start, Block::new(card, *size), origin);
            }
            self.run(stream, work)?;
        }
        Ok(())
    }
}

entries! {
    10000 cuGraphInstantiate | 11000 cuGraphInstantiate_v2(
        out: Out<Handle>, graph: Handle, _failed_node: usize, _log: usize, _log_size: usize,
    ) {
        answer(out, |driver| driver.instantiate(graph, 0))
    }
    11040 cuGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, flags: u64) {
        require(flags & UPLOAD == 0)?;
        answer(out, |driver| driver.instantiate(graph, flags))
    }
    12000 cuGraphInstantiateWithParams | 12000 cuGraphInstantiateWithParams_ptsz(
        out: Out<Handle>,
        graph: Handle,
        parameters: Out<Parameters>,
    ) {
        let asked = parameters.get()?;
        let result = answer(out, |driver| {
            let exec = driver.instantiate(graph, asked.flags)?;
            if asked.flags & UPLOAD != 0 {
                driver
                    .upload(exec, asked.upload_stream.or(DEFAULT))
                    .inspect_err(|_| _ = driver.execs.remove(&exec))?;
            }
            Ok(exec)
        });
        parameters.set(Parameters { failed_node: 0, result: result.is_err().into(), ..asked })?;
        result
    }
    11010 cuGraphUpload | 11010 cuGraphUpload_ptsz(exec: Handle, stream: StreamArg) {
        with(|driver| driver.upload(exec, stream.or(DEFAULT)))
    }
    10000 cuGraphLaunch | 10000 cuGraphLaunch_ptsz(exec: Handle, stream: StreamArg) {
        with(|driver| driver.launch_graph(exec, stream.or(DEFAULT)))
    }
    10000 cuGraphExecDestroy(exec: Handle) { with(|driver| require(driver.execs.remove(&exec).is_some())) }
}

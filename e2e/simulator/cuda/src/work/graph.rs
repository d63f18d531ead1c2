//! Building graphs and reading them. Nodes run in the order in which they were added.

use std::collections::BTreeSet;
use std::rc::Rc;

use simulator_cards::ffi::{In, Out};

use super::Work;
use crate::driver::{Handle, Table, answer, with};
use crate::error::{Error, Result, require};
use crate::memory::extent::{Span, round_up};
use crate::memory::heap::ALIGNMENT;
use crate::memory::pool::Properties;

#[derive(Default)]
pub struct Graphs {
    pub table: Table<Graph>,
    nodes: Table<Node>,
}

#[derive(Default)]
pub struct Graph {
    nodes: Vec<Handle>,
}

struct Node {
    after: Vec<Handle>,
    work: Work,
}

/// An allocation node. Its address is fixed from the start.
#[derive(Clone)]
pub struct Allocation {
    pub pool: Properties,
    pub size: u64,
    pub span: Rc<Span>,
    /// The size of the first allocation at this address, which later ones reuse.
    pub room: u64,
}

/// A `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[repr(C)]
#[derive(Clone, Copy)]
struct AllocationParameters {
    pool: Properties,
    accesses: [usize; 2],
    size: u64,
    address: u64,
}

/// The start of a `CUgraphNodeParams` for a child graph.
#[repr(C)]
#[derive(Clone, Copy)]
struct ChildParameters {
    graph: Handle,
    moved: u32,
}

const CHILD: u32 = 4;
const EMPTY: u32 = 5;
const ALLOCATE: u32 = 10;
const FREE: u32 = 11;

impl Graphs {
    fn graph(&mut self, graph: Handle) -> Result<&mut Graph> {
        self.table.find(graph).or(Err(Error::InvalidValue))
    }

    fn work(&self, node: Handle) -> Result<&Work> {
        self.nodes.get(&node).map(|node| &node.work).ok_or(Error::InvalidValue)
    }

    pub fn add_node(&mut self, graph: Handle, after: &[Handle], work: Work) -> Result<Handle> {
        self.graph(graph)?;
        require(after.iter().all(|node| self.nodes.contains_key(node)))?;
        let node = self.nodes.add(Node { after: after.to_vec(), work });
        self.graph(graph)?.nodes.push(node);
        Ok(node)
    }

    /// Chooses an allocation's address: the smallest that is sure to have been freed by then, or a new one.
    pub fn place(
        &mut self,
        graph: Handle,
        after: &[Handle],
        pool: Properties,
        size: u64,
    ) -> Result<Allocation> {
        require(size > 0)?;
        let card = pool.placement.card()?.index;
        let mut earlier: BTreeSet<Handle> = after.iter().copied().collect();
        let (mut seen, mut freed, mut candidates) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
        for handle in self.graph(graph)?.nodes.clone().into_iter().rev() {
            let node = self.nodes.find(handle)?;
            if earlier.contains(&handle) {
                earlier.extend(&node.after);
            }
            match &node.work {
                Work::Free(address) if earlier.contains(&handle) => _ = freed.insert(*address),
                Work::Allocate(old) if seen.insert(old.span.start) && freed.contains(&old.span.start) => {
                    candidates.push(old.clone());
                }
                _ => {}
            }
        }
        candidates
            .retain(|old| old.room >= size && old.pool.placement.card().is_ok_and(|old| old.index == card));
        Ok(match candidates.into_iter().min_by_key(|old| old.room) {
            Some(old) => Allocation { pool, size, ..old },
            None => {
                Allocation { pool, size, span: Rc::new(Span::take(size)?), room: round_up(size, ALIGNMENT)? }
            }
        })
    }

    /// A graph's work in order, with that of its children in their places.
    pub fn flatten(&mut self, graph: Handle) -> Result<Vec<Work>> {
        let mut flat = Vec::new();
        for node in self.graph(graph)?.nodes.clone() {
            match self.work(node)?.clone() {
                Work::Child(child) => flat.extend(self.flatten(child)?),
                work => flat.push(work),
            }
        }
        Ok(flat)
    }

    pub fn destroy(&mut self, graph: Handle) -> Result {
        for node in self.table.take(graph).or(Err(Error::InvalidValue))?.nodes {
            if let Work::Child(child) = self.nodes.take(node)?.work {
                self.destroy(child)?;
            }
        }
        Ok(())
    }

    /// A graph with allocation or free nodes cannot be copied.
    fn copy(&mut self, graph: Handle) -> Result<Handle> {
        if self.flatten(graph)?.iter().any(|work| matches!(work, Work::Allocate(_) | Work::Free(_))) {
            return Err(Error::NotSupported);
        }
        let copy = self.table.add(Graph::default());
        for node in self.graph(graph)?.nodes.clone() {
            let work = match self.work(node)?.clone() {
                Work::Child(child) => Work::Child(self.copy(child)?),
                work => work,
            };
            self.add_node(copy, &[], work)?;
        }
        Ok(copy)
    }

    fn add_child(&mut self, graph: Handle, after: &[Handle], child: ChildParameters) -> Result<Handle> {
        require(graph != child.graph)?;
        self.graph(child.graph)?;
        let child = if child.moved == 0 { self.copy(child.graph)? } else { child.graph };
        self.add_node(graph, after, Work::Child(child))
    }

    fn add_allocation(
        &mut self,
        graph: Handle,
        after: &[Handle],
        parameters: Out<AllocationParameters>,
    ) -> Result<Handle> {
        let asked = parameters.get()?;
        let allocation = self.place(graph, after, asked.pool, asked.size)?;
        parameters.set(AllocationParameters { address: allocation.span.start, ..asked })?;
        self.add_node(graph, after, Work::Allocate(allocation))
    }
}

/// A `CUgraphNodeParams`: the kind, padding, and then what that kind needs.
type AnyParameters = Out<[u32; 4]>;

fn add_any(out: Out<Handle>, graph: Handle, after: &[Handle], parameters: AnyParameters) -> Result {
    answer(out, |driver| match parameters.get()?[0] {
        CHILD => driver.graphs.add_child(graph, after, parameters.next()?.get()?),
        EMPTY => driver.graphs.add_node(graph, after, Work::Nothing),
        ALLOCATE => driver.graphs.add_allocation(graph, after, parameters.next()?),
        FREE => driver.graphs.add_node(graph, after, Work::Free(parameters.next()?.get()?)),
        _ => Err(Error::NotSupported),
    })
}

entries! {
    10000 cuGraphCreate(out: Out<Handle>, flags: u32) {
        require(flags == 0)?;
        answer(out, |driver| Ok(driver.graphs.table.add(Graph::default())))
    }
    10000 cuGraphClone(out: Out<Handle>, graph: Handle) { answer(out, |driver| driver.graphs.copy(graph)) }
    10000 cuGraphDestroy(graph: Handle) { with(|driver| driver.graphs.destroy(graph)) }

    10000 cuGraphAddEmptyNode(out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize) {
        answer(out, |driver| driver.graphs.add_node(graph, after.items(count)?, Work::Nothing))
    }
    10000 cuGraphAddChildGraphNode(
        out: Out<Handle>,
        graph: Handle,
        after: In<Handle>,
        count: usize,
        child: Handle,
    ) {
        answer(out, |driver| {
            driver.graphs.add_child(graph, after.items(count)?, ChildParameters { graph: child, moved: 0 })
        })
    }
    11040 cuGraphAddMemAllocNode(
        out: Out<Handle>,
        graph: Handle,
        after: In<Handle>,
        count: usize,
        parameters: Out<AllocationParameters>,
    ) {
        answer(out, |driver| driver.graphs.add_allocation(graph, after.items(count)?, parameters))
    }
    11040 cuGraphAddMemFreeNode(
        out: Out<Handle>,
        graph: Handle,
        after: In<Handle>,
        count: usize,
        address: u64,
    ) {
        answer(out, |driver| driver.graphs.add_node(graph, after.items(count)?, Work::Free(address)))
    }
    12020 cuGraphAddNode(
        out: Out<Handle>,
        graph: Handle,
        after: In<Handle>,
        count: usize,
        parameters: AnyParameters,
    ) {
        add_any(out, graph, after.items(count)?, parameters)
    }
    12030 cuGraphAddNode_v2(
        out: Out<Handle>,
        graph: Handle,
        after: In<Handle>,
        _edges: usize,
        count: usize,
        parameters: AnyParameters,
    ) {
        add_any(out, graph, after.items(count)?, parameters)
    }

    10000 cuGraphGetNodes(graph: Handle, out: Out<Handle>, count: Out<usize>) {
        answer(count, |driver| {
            let mut nodes = driver.graphs.graph(graph)?.nodes.clone();
            let mut found = nodes.len();
            if out.check().is_ok() {
                nodes.resize(count.get()?, 0);
                out.set_items(0, &nodes)?;
                found = found.min(nodes.len());
            }
            Ok(found)
        })
    }
    10000 cuGraphNodeGetType(node: Handle, out: Out<u32>) {
        answer(out, |driver| Ok(match driver.graphs.work(node)? {
            Work::Kernel(_) => 0,
            Work::Copy { .. } => 1,
            Work::Fill { .. } => 2,
            Work::Child(_) => CHILD,
            Work::Nothing => EMPTY,
            Work::Allocate(_) => ALLOCATE,
            Work::Free(_) => FREE,
        }))
    }
    10000 cuGraphChildGraphNodeGetGraph(node: Handle, out: Out<Handle>) {
        answer(out, |driver| match *driver.graphs.work(node)? {
            Work::Child(child) => Ok(child),
            _ => Err(Error::InvalidValue),
        })
    }
    11040 cuGraphMemAllocNodeGetParams(node: Handle, out: Out<AllocationParameters>) {
        answer(out, |driver| match *driver.graphs.work(node)? {
            Work::Allocate(Allocation { pool, size, ref span, .. }) => {
                Ok(AllocationParameters { pool, accesses: [0; 2], size, address: span.start })
            }
            _ => Err(Error::InvalidValue),
        })
    }
    11040 cuGraphMemFreeNodeGetParams(node: Handle, out: Out<u64>) {
        answer(out, |driver| match *driver.graphs.work(node)? {
            Work::Free(address) => Ok(address),
            _ => Err(Error::InvalidValue),
        })
    }
}

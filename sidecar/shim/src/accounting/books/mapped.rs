//! Memory from `cuMemCreate`, which lives for as long as any handle to it or mapping of it does.

use std::collections::BTreeMap;

use gpuslice_api::Bytes;
use rustc_hash::FxHashMap;

use super::account::CardIndex;
use crate::driver::cuda::Handle;

/// A physical allocation's card and size. An import has none: it is charged to its owner.
pub type Charge = Option<(CardIndex, Bytes)>;

/// Names an allocation for good. A handle's value does not: the driver may use it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(u64);

struct Allocation {
    charge: Charge,
    /// Handles and mappings.
    references: u32,
    is_exported: bool,
}

#[derive(Default)]
pub struct Mapped {
    allocations: FxHashMap<Id, Allocation>,
    /// Each handle value's allocation, and how many times the program holds that value.
    handles: FxHashMap<Handle, (Id, u32)>,
    /// By the address at which the mapping starts.
    mappings: BTreeMap<u64, Id>,
    last_id: u64,
    imports: usize,
}

impl Mapped {
    pub fn create(&mut self, handle: Handle, charge: Charge) {
        self.last_id += 1;
        self.imports += usize::from(charge.is_none());
        self.allocations.insert(Id(self.last_id), Allocation { charge, references: 1, is_exported: false });
        self.handles.insert(handle, (Id(self.last_id), 1));
    }

    pub fn export(&mut self, handle: Handle) {
        if let Some(allocation) = self.handles.get(&handle).and_then(|(id, _)| self.allocations.get_mut(id)) {
            allocation.is_exported = true;
        }
    }

    /// Whether it is this process's own, and another may have it open.
    pub fn is_exported(&self, id: Id) -> bool {
        self.allocations
            .get(&id)
            .is_some_and(|allocation| allocation.is_exported && allocation.charge.is_some())
    }

    pub fn has_imports(&self) -> bool {
        self.imports > 0
    }

    fn refer(&mut self, id: Id) {
        if let Some(allocation) = self.allocations.get_mut(&id) {
            allocation.references += 1;
        }
    }

    /// The program got another handle to what is mapped at `address`.
    pub fn retain(&mut self, handle: Handle, address: u64) {
        // The driver accepted the address, and another's mapping would be an import that is listed too.
        if let Some(id) = self
            .mappings
            .range(..=address)
            .next_back()
            .map(|(_, id)| *id)
            .filter(|id| self.allocations.contains_key(id))
        {
            self.refer(id);
            self.put_back_handle(handle, id);
        }
    }

    /// Lists a mapping. One of host memory is listed too, so that `retain` does not find its neighbour.
    pub fn map(&mut self, address: u64, handle: Handle) {
        let id = self.handles.get(&handle).map_or(Id(0), |(id, _)| *id);
        self.refer(id);
        self.mappings.insert(address, id);
    }

    /// Takes a handle off the list before it is released. Its reference stays until `drop_reference`.
    pub fn take_handle(&mut self, handle: Handle) -> Option<Id> {
        let (id, held) = self.handles.remove(&handle)?;
        if held > 1 {
            self.handles.insert(handle, (id, held - 1));
        }
        Some(id)
    }

    pub fn put_back_handle(&mut self, handle: Handle, id: Id) {
        self.handles.entry(handle).or_insert((id, 0)).1 += 1;
    }

    /// Takes off the list every mapping that starts in a range, as `take_handle` does a handle.
    pub fn take_mappings(&mut self, address: u64, bytes: Bytes) -> Vec<(u64, Id)> {
        self.mappings.extract_if(address..address.saturating_add(bytes.get()), |_, _| true).collect()
    }

    pub fn put_back_mappings(&mut self, mappings: Vec<(u64, Id)>) {
        self.mappings.extend(mappings);
    }

    pub fn charge(&self, id: Id) -> Charge {
        self.allocations.get(&id)?.charge
    }

    /// Returns the allocation's charge if that was its last reference.
    pub fn drop_reference(&mut self, id: Id) -> Charge {
        let allocation = self.allocations.get_mut(&id)?;
        allocation.references -= 1;
        if allocation.references > 0 {
            return None;
        }
        let charge = self.allocations.remove(&id)?.charge;
        self.imports -= usize::from(charge.is_none());
        charge
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHARGE: Charge = Some((0, Bytes::mib(64)));

    fn release(mapped: &mut Mapped, handle: Handle) -> Charge {
        let id = mapped.take_handle(handle)?;
        mapped.drop_reference(id)
    }

    fn unmap(mapped: &mut Mapped, address: u64, bytes: u64) -> Vec<Charge> {
        mapped
            .take_mappings(address, Bytes::new(bytes))
            .into_iter()
            .map(|(_, id)| mapped.drop_reference(id))
            .collect()
    }

    #[test]
    fn memory_is_credited_with_its_last_handle_or_mapping() {
        let mut mapped = Mapped::default();
        mapped.create(Handle(7), CHARGE);
        mapped.map(1000, Handle(7));
        mapped.map(2000, Handle(7));
        assert_eq!(release(&mut mapped, Handle(7)), None);
        assert_eq!(release(&mut mapped, Handle(7)), None);
        mapped.retain(Handle(7), 2500);
        assert_eq!(unmap(&mut mapped, 1000, 2000), [None, None]);
        assert_eq!(release(&mut mapped, Handle(7)), CHARGE);
    }

    #[test]
    fn a_handle_value_that_is_used_again_names_the_new_memory() {
        let mut mapped = Mapped::default();
        mapped.create(Handle(7), CHARGE);
        mapped.map(1000, Handle(7));
        release(&mut mapped, Handle(7));
        mapped.create(Handle(7), None);
        assert!(mapped.has_imports());
        assert_eq!(release(&mut mapped, Handle(7)), None);
        assert!(!mapped.has_imports());
        assert_eq!(unmap(&mut mapped, 1000, 1000), [CHARGE]);
    }
}

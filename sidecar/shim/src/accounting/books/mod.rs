//! What this process holds, as plain data. Nothing here calls the driver or touches the ledger.

mod account;
mod blocks;
mod handover;
mod mapped;
mod residency;

use gpuslice_api::Bytes;
use gpuslice_ledger::{Holding, Kind, is_stray};
use rustc_hash::{FxHashMap, FxHashSet};

pub use self::account::{Account, CardIndex};
pub use self::blocks::{Block, Blocks, PAGE};
use self::handover::Handover;
pub use self::mapped::Id;
use self::mapped::Mapped;
pub use self::residency::{Event, Place, Residency, Stacks};
use crate::driver::cuda::{Context, Device, Handle, Stream};
use crate::driver::events;

/// A context of this process.
#[derive(Clone, Copy, Debug)]
pub struct ContextEntry {
    pub context: Context,
    pub card: CardIndex,
    pub device: Device,
    pub primary: bool,
    /// What was charged for it. The rest of its cost is in the account's unexplained part.
    pub bytes: Bytes,
    /// How many threads its card runs at once, and the stack that each was last known to have.
    pub threads: u64,
    pub stack: Bytes,
    /// How many times `cuCtxAttach` has put off its end.
    pub attached: u32,
}

/// An array, and what it was charged.
#[derive(Clone, Copy, Debug)]
pub struct Array {
    pub card: CardIndex,
    pub context: Context,
    pub bytes: Bytes,
}

/// Everything that the hooks have seen and that still exists.
#[derive(Default)]
pub struct Books {
    pub accounts: Accounts,
    pub residency: Residency,
    pub contexts: Vec<ContextEntry>,
    pub blocks: Blocks,
    pub mapped: Mapped,
    pub arrays: FxHashMap<Handle, Array>,
    pub streams: FxHashMap<Stream, Context>,
    /// For each stream that was destroyed while it had work, an event after that work.
    pub last_events: Vec<(events::Event, Context)>,
    /// A stream was destroyed in a capture, when it could not be asked about its earlier work.
    pub has_unseen_work: bool,
    /// The streams on which graph captures began that are still open, and whether there ever was one.
    pub captures: Vec<(Stream, Context)>,
    pub has_captured: bool,
    /// The most that launching each graph with allocation nodes can take, by device.
    pub graphs: FxHashMap<Handle, Vec<(Device, Bytes)>>,
    /// The last such graph that was launched, while the memory that it took is still mapped for it.
    pub last_graph: Option<(Handle, Stream)>,
    /// Addresses and events that other processes may have open.
    pub exported: FxHashSet<u64>,
    /// Addresses and events of other processes, with how many times each is open.
    pub imported: FxHashMap<u64, u32>,
    /// Memory went out, or came in, in a way whose end we cannot see.
    pub exported_for_good: bool,
    pub imported_for_good: bool,
    /// What the program has freed, and this process keeps for others that have it open.
    pub still_imported: Bytes,
    /// What it has freed, and stays charged for until some importer has measured itself.
    pub handovers: Vec<Handover>,
    /// Pools of managed memory, and what each is charged on each card.
    pub managed_pools: FxHashMap<Handle, FxHashMap<CardIndex, Bytes>>,
}

/// One account for each card of the grant.
#[derive(Default)]
pub struct Accounts(Vec<Account>);

impl Accounts {
    pub fn new(cards: usize) -> Self {
        Self(vec![Account::default(); cards])
    }

    /// Changes a card's account.
    #[inline]
    pub fn on<T: Default>(&mut self, card: CardIndex, change: impl FnOnce(&mut Account) -> T) -> T {
        self.0.get_mut(card).map(change).unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Account> {
        self.0.iter()
    }

    /// Whether the process has a context on `card`, and all of its data on other cards.
    pub fn is_stray(&self, card: CardIndex) -> bool {
        let has_data = || self.iter().any(Account::has_data);
        self.get(card).is_some_and(|here| is_stray(here.of(Kind::Context), here.has_data(), has_data))
    }

    pub fn get(&self, card: CardIndex) -> Option<&Account> {
        self.0.get(card)
    }
}

impl Books {
    /// What this process is charged on a card.
    #[inline(always)]
    pub fn charge(&self, card: CardIndex) -> Bytes {
        self.accounts.get(card).map_or(Bytes::ZERO, |account| account.total(self.residency.is_on_card()))
    }

    /// The charge and its parts.
    pub fn holding(&self, card: CardIndex) -> Holding {
        let holding = |account: &Account| {
            account.holding(self.residency.is_on_card(), self.shrunk_by(card), self.residency.swapped())
        };
        self.accounts.get(card).map(holding).unwrap_or_default()
    }

    /// What the stacks that were given back on a card took.
    pub fn shrunk_by(&self, card: CardIndex) -> Bytes {
        self.residency.shrunk_on(card).map(|stacks| stacks.bytes).sum()
    }

    /// Charges the pages of a new block.
    pub fn add_block(&mut self, address: u64, block: Block) {
        let (replaced, new_pages) = self.blocks.insert(address, block);
        self.accounts.on(block.card, |account| account.add(block.kind, new_pages));
        // The driver has reused the address, so the earlier block is gone, with a context that is ending.
        if let Some(replaced) = replaced {
            self.release_block(address, replaced);
        }
    }

    /// Takes off the pages that a block, already taken from the list, was the last to use.
    pub fn release_block(&mut self, address: u64, block: Block) -> Bytes {
        let freed = self.blocks.leave_pages(address, block);
        self.accounts.on(block.card, |account| account.remove(block.kind, freed));
        if !self.exported.is_empty() {
            self.exported.remove(&address);
        }
        freed
    }

    pub fn primary_on(&self, card: CardIndex) -> Option<Context> {
        self.contexts.iter().find(|entry| entry.primary && entry.card == card).map(|entry| entry.context)
    }

    pub fn context_mut(&mut self, context: Context) -> Option<&mut ContextEntry> {
        self.contexts.iter_mut().find(|entry| entry.context == context)
    }

    pub fn contexts_on(&self, card: CardIndex) -> impl Iterator<Item = &ContextEntry> {
        self.contexts.iter().filter(move |entry| entry.card == card)
    }

    /// Takes off a context that has ended, and all that ended with it. A primary context also owns what
    /// was made in contexts that are not listed, which are its green contexts.
    pub fn remove_context(&mut self, context: Context) {
        let Some(ended) = self.context_mut(context).copied() else { return };
        self.contexts.retain(|entry| entry.context != context);
        let living: Vec<Context> = self.contexts.iter().map(|entry| entry.context).collect();
        let owned = |card, owner| {
            owner == context || (ended.primary && card == ended.card && !living.contains(&owner))
        };
        for (address, block) in self.blocks.take_where(|block| owned(block.card, block.context)) {
            self.release_block(address, block);
        }
        let arrays = self
            .arrays
            .extract_if(|_, array| owned(array.card, array.context))
            .map(|(_, array)| array.bytes)
            .sum();
        self.residency.apply(Event::Unshrank(context));
        let was_last = self.contexts_on(ended.card).next().is_none();
        self.accounts.on(ended.card, |account| {
            if was_last {
                account.expect_nothing();
            }
            account.remove(Kind::Allocated, arrays);
            account.remove(Kind::Context, ended.bytes);
        });
        self.captures.retain(|(_, owner)| *owner != context);
        self.forget_streams(|owner| owned(ended.card, owner));
        if self.contexts.is_empty() {
            self.exported.clear();
            self.imported.clear();
        }
    }

    /// Several threads' own streams go by one name, so only one capture is taken off.
    pub fn end_capture(&mut self, stream: Stream) {
        if let Some(at) = self.captures.iter().position(|(origin, _)| *origin == stream) {
            self.captures.swap_remove(at);
        }
    }

    /// Drops the streams whose context `may_end`, so that no dead handle is ever queried.
    pub fn forget_streams(&mut self, may_end: impl Fn(Context) -> bool) {
        self.streams.retain(|_, owner| !may_end(*owner));
        self.last_events.retain(|(_, owner)| !may_end(*owner));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A primary context, a created one and a green one, each with a block and a stream.
    fn three_contexts() -> (Books, [Context; 3]) {
        let mut books = Books { accounts: Accounts::new(1), ..Books::default() };
        let (primary, created, green) = (Context(1), Context(2), Context(3));
        for context in [primary, created] {
            let (bytes, device) = (Bytes::mib(500), Device(0));
            books.contexts.push(ContextEntry {
                context,
                card: 0,
                device,
                primary: context == primary,
                bytes,
                threads: 1,
                stack: bytes,
                attached: 0,
            });
            books.accounts.on(0, |account| account.add(Kind::Context, bytes));
        }
        for (context, size) in [(primary, 2), (created, 4), (green, 8)] {
            books.add_block(
                size << 30,
                Block { bytes: Bytes::mib(size), card: 0, kind: Kind::Allocated, context },
            );
            books.streams.insert(Stream(context.0), context);
        }
        (books, [primary, created, green])
    }

    #[test]
    fn a_green_contexts_streams_are_followed_until_its_primary_ends() {
        let (mut books, [primary, created, _]) = three_contexts();
        books.remove_context(created);
        assert_eq!(books.streams.len(), 2);
        books.remove_context(primary);
        assert!(books.streams.is_empty());
    }

    #[test]
    fn a_context_takes_its_own_memory_with_it_and_a_primary_that_of_its_green_contexts() {
        let (mut books, [primary, created, _]) = three_contexts();
        books.remove_context(primary);
        assert_eq!(books.charge(0), Bytes::mib(504));
        books.remove_context(created);
        assert_eq!(books.charge(0), Bytes::ZERO);
    }
}

//! The frames between callers, the engine and the executor. Each is one message of a `SOCK_SEQPACKET`
//! socket, in little-endian order. `gpuslice/_wire.py` is the other end.
//!
//! | Bytes | Field |
//! |---|---|
//! | 1, 1, 2, 4, 8 | version, kind, flags, count of entries, number |
//! | 8, 8, 8, 4, 4 each | an entry: caller, share, size, rows, length |
//! | the rest | the tail: a layout, or JSON |

/// The longest frame. It is below the smallest send buffer that Linux gives a socket by default.
pub const MAX_FRAME: usize = 96 << 10;
const VERSION: u8 = 2;

/// On [`Kind::Done`]: the model has room for another batch.
pub const ROOM: u16 = 1;
/// On [`Kind::Reply`] and [`Kind::Batch`]: the next frame is likely to come so soon that spinning pays.
pub const SPIN: u16 = 2;
/// On [`Kind::Done`]: the model raised, and the results hold its exception.
pub const RAISED: u16 = 4;
/// On [`Kind::Call`] and [`Kind::Batch`]: a callback made this call, while the same model waits for that callback.
pub const NESTED: u16 = 8;
/// On [`Kind::Call`]: it loads weights, which a model that has lost its state takes as a new start.
pub const RESTORES: u16 = 16;
/// On [`Kind::Call`]: the caller would take a call slot for more calls like this one.
pub const WANTS_CALL_SLOT: u16 = 32;

/// What a frame says. Only ever append.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// JSON, in any direction, perhaps with a file.
    Control,
    /// From a caller: run the model of the share `number` on the layout in the tail. The first brings the segment.
    Call,
    /// To a caller: the layout of its results, and an entry with the rows and length to fill in.
    Reply,
    /// To a caller, or from the executor about its entries: a failure, as JSON.
    Failed,
    /// To the executor: run the model for these entries, whose layout is the tail.
    Batch,
    /// From the executor: these entries have results with this layout, after `number` nanoseconds.
    Done,
    /// To the executor: the segment of the caller `number`.
    Attach,
    /// To the executor: the caller `number` has gone.
    Detach,
    /// From the executor to the caller `number`, during its call: a question, whose layout is the tail.
    Ask,
    /// The answer. On its way to the executor, `number` is the caller, and no tail means that it has gone.
    Answer,
    /// From the executor: these entries did not run, because another share has changed the model.
    Again,
    /// To the executor: these entries of the next batch, whose layout is the tail, may have slots. With no entries,
    /// all slots must close. From the executor to the caller `number`, during its call: the socket of its slot.
    CallSlot,
}

const KINDS: [Kind; 12] = {
    use Kind::*;
    [Control, Call, Reply, Failed, Batch, Done, Attach, Detach, Ask, Answer, Again, CallSlot]
};

/// One call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    /// Whose it is. A connection has one call at a time.
    pub caller: u64,
    /// The share that it calls.
    pub share: u64,
    /// Where its inputs end in its segment, and its results begin.
    pub size: u64,
    /// Its rows, or 0 if it cannot be batched.
    pub rows: u32,
    /// The length of its rows, if they may be padded.
    pub length: u32,
}

/// One message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Frame<'a> {
    pub kind: Kind,
    pub flags: u16,
    pub number: u64,
    pub entries: Vec<Entry>,
    pub tail: &'a [u8],
}

/// Why some bytes are no frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum FrameError {
    #[error("the frame is cut short")]
    Short,
    #[error("the frame is longer than {MAX_FRAME} bytes")]
    Long,
    #[error(
        "the frame has version {0}, and this sidecar reads version {VERSION}; use its own Python package"
    )]
    Version(u8),
    #[error("the frame is of the unknown kind {0}")]
    Kind(u8),
}

impl<'a> Frame<'a> {
    /// A frame with no flags and no entries.
    pub fn new(kind: Kind, number: u64, tail: &'a [u8]) -> Self {
        Self { kind, flags: 0, number, entries: Vec::new(), tail }
    }

    /// Reads one message.
    pub fn parse(mut bytes: &'a [u8]) -> Result<Self, FrameError> {
        if bytes.len() > MAX_FRAME {
            return Err(FrameError::Long);
        }
        let rest = &mut bytes;
        let [version, kind] = take(rest)?;
        if version != VERSION {
            return Err(FrameError::Version(version));
        }
        let kind = *KINDS.get(usize::from(kind)).ok_or(FrameError::Kind(kind))?;
        let flags = u16::from_le_bytes(take(rest)?);
        let count = u32::from_le_bytes(take(rest)?);
        let number = u64::from_le_bytes(take(rest)?);
        let entries = (0..count).map(|_| {
            Ok(Entry {
                caller: u64::from_le_bytes(take(rest)?),
                share: u64::from_le_bytes(take(rest)?),
                size: u64::from_le_bytes(take(rest)?),
                rows: u32::from_le_bytes(take(rest)?),
                length: u32::from_le_bytes(take(rest)?),
            })
        });
        let entries = entries.collect::<Result<_, _>>()?;
        Ok(Self { kind, flags, number, entries, tail: bytes })
    }

    /// The message.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(16 + size_of_val(&*self.entries) + self.tail.len());
        bytes.extend([VERSION, self.kind as u8]);
        bytes.extend(self.flags.to_le_bytes());
        bytes.extend((self.entries.len() as u32).to_le_bytes());
        bytes.extend(self.number.to_le_bytes());
        for entry in &self.entries {
            bytes.extend(entry.caller.to_le_bytes());
            bytes.extend(entry.share.to_le_bytes());
            bytes.extend(entry.size.to_le_bytes());
            bytes.extend(entry.rows.to_le_bytes());
            bytes.extend(entry.length.to_le_bytes());
        }
        bytes.extend_from_slice(self.tail);
        bytes
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], FrameError> {
    let (first, rest) = bytes.split_first_chunk().ok_or(FrameError::Short)?;
    *bytes = rest;
    Ok(*first)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_format_is_pinned() {
        let entries = vec![Entry { caller: 3, share: 7, size: 4, rows: 5, length: 6 }];
        let frame = Frame { kind: Kind::Done, flags: ROOM, number: 2, entries, tail: b"x" };
        let head = [2, 5, 1, 0, 1, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0];
        let entry =
            [3, 0, 0, 0, 0, 0, 0, 0, 7, 0, 0, 0, 0, 0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0, 5, 0, 0, 0, 6, 0, 0, 0];
        assert_eq!(frame.encode(), [&head[..], &entry, b"x"].concat());
        assert_eq!(Frame::parse(&frame.encode()), Ok(frame));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_bytes_are_refused_or_encode_to_themselves(
            kind in 0u8..14,
            count in prop_oneof![0u32..5, any::<u32>()],
            rest in prop::collection::vec(any::<u8>(), 0..120),
        ) {
            let bytes = [&[VERSION, kind, 7, 7][..], &count.to_le_bytes(), &rest].concat();
            let whole = kind < 12 && rest.len() as u64 >= 8 + 32 * u64::from(count);
            prop_assert_eq!(Frame::parse(&bytes).ok().map(|frame| frame.encode()), whole.then_some(bytes.clone()));
        }
    }
}

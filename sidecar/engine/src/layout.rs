//! What lies in a segment, and which calls may share a batch. `gpuslice/_layout.py` is the other end.
//!
//! A layout is a line of JSON and then a structure, which only Python reads. The JSON lists the leaves:
//! the tensors, which lie one after another in the segment. A template is a layout with symbols in its
//! shapes. Calls with equal templates differ only in their tensors' values, rows and padding.

use gpuslice_api::Bytes;
use serde::{Deserialize, Serialize};

/// The most bytes of tensors in one call.
pub const MAX_BYTES: u64 = 1 << 30;
/// The same for a whole model's weights.
const MAX_WHOLE: u64 = 1 << 40;
/// The longest layout, which leaves room in a frame for the entries of the largest batch.
pub const MAX_LAYOUT: usize = 60 << 10;
/// Each leaf begins at a multiple of this.
const ALIGNMENT: u64 = 64;
/// In a template's shape: the call's rows, and the length of those rows.
const ROWS: i64 = -1;
const LENGTH: i64 = -2;

/// One tensor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leaf {
    /// `tensor` or `array`; `pickle` for a structure that is too long for a frame; `strings` from gRPC.
    pub kind: String,
    /// The type of its elements, by its name in Python.
    pub dtype: String,
    /// The size of one.
    pub itemsize: u8,
    /// Its shape.
    pub shape: Vec<i64>,
    /// For gRPC, its name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// For `strings`, the shape of the strings that these bytes hold.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strings: Option<Vec<i64>>,
}

/// The JSON of a layout or a template.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Layout {
    /// The tensors.
    pub leaves: Vec<Leaf>,
    /// The call has an attention mask, so zeros after the end of its rows may be ignored.
    pub masked: bool,
    /// The call carries a whole model's weights, so it may pass [`MAX_BYTES`].
    pub whole: bool,
    /// In a template: the length that its rows may be padded to, or 0.
    pub width: u32,
    /// In a template: the caller's tensors are one example each, and lack the first axis.
    pub stacked: bool,
    /// In a template: the call has one row. `squeeze` gives such a call's results another shape.
    pub single: bool,
}

/// A call, as the queue sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Its template and structure. Only calls with equal ones share a batch.
    pub key: Vec<u8>,
    /// Where its leaves end.
    pub size: u64,
    /// Its rows, or 0 if it cannot be batched.
    pub rows: u32,
    /// The length of its rows, if they may be padded.
    pub length: u32,
}

/// Why a layout was refused.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum LayoutError {
    #[error("the call's layout is malformed ({0})")]
    Malformed(#[from] serde_json::Error),
    #[error("the call has so many tensors that their description passes the limit of {MAX_LAYOUT} bytes")]
    Long,
    #[error("the shape {0:?} has a negative length")]
    Negative(Vec<i64>),
    #[error("the call's tensors pass the limit of {}; send fewer rows at a time", Bytes::new(MAX_BYTES))]
    Large,
}

impl Leaf {
    /// Its size, if any call could hold that.
    pub fn bytes(&self) -> Result<u64, LayoutError> {
        let size = self.shape.iter().try_fold(u64::from(self.itemsize), |size, length| {
            u64::try_from(*length).map(|length| size.saturating_mul(length))
        });
        let size = size.map_err(|_| LayoutError::Negative(self.shape.clone()))?;
        if size > MAX_WHOLE { Err(LayoutError::Large) } else { Ok(size) }
    }
}

impl Layout {
    /// Splits a frame's tail into its layout and its structure.
    pub fn parse(tail: &[u8]) -> Result<(Self, &[u8]), LayoutError> {
        let mut parts = tail.splitn(2, |byte| *byte == b'\n');
        Ok((serde_json::from_slice(parts.next().unwrap_or_default())?, parts.next().unwrap_or_default()))
    }

    /// The tail of a frame.
    pub fn encode(&self, structure: &[u8]) -> Result<Vec<u8>, LayoutError> {
        let mut tail = serde_json::to_vec(self)?;
        tail.push(b'\n');
        tail.extend_from_slice(structure);
        if tail.len() > MAX_LAYOUT { Err(LayoutError::Long) } else { Ok(tail) }
    }

    /// Where each leaf begins, and last where they all end.
    pub fn offsets(&self) -> Result<Vec<u64>, LayoutError> {
        let (mut offsets, mut end) = (vec![0], 0);
        for leaf in &self.leaves {
            end += leaf.bytes()?.next_multiple_of(ALIGNMENT);
            offsets.push(end);
        }
        let most = if self.whole { MAX_WHOLE } else { MAX_BYTES };
        if end > most { Err(LayoutError::Large) } else { Ok(offsets) }
    }

    /// Turns a template into one call's layout.
    pub fn fill(&mut self, rows: u32, length: u32) {
        for value in self.leaves.iter_mut().flat_map(|leaf| &mut leaf.shape) {
            *value = match *value {
                ROWS => rows.into(),
                LENGTH => length.into(),
                other => other,
            };
        }
    }

    /// The length that all leaves have along `axis`.
    fn common(&self, axis: usize) -> Option<u32> {
        let length = self.leaves.first()?.shape.get(axis)?;
        let shared = self.leaves.iter().all(|leaf| leaf.shape.get(axis) == Some(length));
        u32::try_from(*length).ok().filter(|length| shared && *length > 0)
    }

    /// Whether its leaves have no axis of rows, or one row on different axes, as a recurrent network's may.
    fn is_one_example(&self) -> bool {
        let may_have_one_row = |leaf: &Leaf| self.common(0).is_none() && leaf.shape[..2].contains(&1);
        self.leaves.iter().all(|leaf| leaf.shape.len() <= 1 || may_have_one_row(leaf))
    }

    /// Takes the length that all leaves have along `axis` out of the template.
    fn free(&mut self, axis: usize, symbol: i64) -> u32 {
        let Some(length) = self.common(axis) else { return 0 };
        self.leaves.iter_mut().for_each(|leaf| leaf.shape[axis] = symbol);
        length
    }
}

impl Shape {
    /// Reads the tail of a call.
    pub fn of(tail: &[u8]) -> Result<Self, LayoutError> {
        let (Layout { leaves, masked, whole, .. }, structure) = Layout::parse(tail)?;
        let mut template = Layout { leaves, whole, ..Layout::default() };
        let size = template.offsets()?.pop().unwrap_or(0);
        let (mut rows, mut length) = (0, 0);
        let is_plain = |leaf: &Leaf| ["tensor", "array"].contains(&&*leaf.kind) && !leaf.shape.contains(&0);
        if size > 0 && template.leaves.iter().all(is_plain) {
            template.stacked = template.is_one_example();
            if template.stacked {
                template.leaves.iter_mut().for_each(|leaf| leaf.shape.insert(0, 1));
            }
            rows = template.free(0, ROWS);
            template.single = rows == 1;
        }
        if masked && rows > 0 && !template.stacked {
            length = template.free(1, LENGTH);
            // Short rows differ the most, and the executor packs them.
            template.width = length.next_multiple_of(if (129..=256).contains(&length) { 32 } else { 128 });
        }
        Ok(Self { key: template.encode(structure)?, size, rows, length })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn layout(shapes: &[&[i64]], masked: bool) -> Layout {
        let leaf = |shape: &&[i64]| Leaf {
            kind: "tensor".into(),
            dtype: "float32".into(),
            itemsize: 4,
            shape: shape.to_vec(),
            name: None,
            strings: None,
        };
        Layout { leaves: shapes.iter().map(leaf).collect(), masked, ..Layout::default() }
    }

    fn shape(shapes: &[&[i64]], masked: bool) -> Shape {
        Shape::of(&layout(shapes, masked).encode(b"structure").unwrap()).unwrap()
    }

    #[test]
    fn calls_are_compatible_when_they_differ_only_in_rows() {
        assert_eq!(shape(&[&[2, 8], &[2]], false).key, shape(&[&[5, 8], &[5]], false).key);
        assert_ne!(shape(&[&[2, 8]], false).key, shape(&[&[2, 9]], false).key);
        assert_ne!(shape(&[&[2, 8]], false).key, shape(&[&[1, 8]], false).key);
        assert_ne!(shape(&[&[8]], false).key, shape(&[&[1, 8]], false).key);
        assert_eq!(shape(&[&[8], &[]], false).rows, 1);
        assert_eq!(shape(&[&[2, 8], &[3, 8]], false).rows, 0);
        assert_eq!(shape(&[&[1, 1, 8], &[2, 1, 16], &[]], false).rows, 1);
        assert_eq!(shape(&[&[5, 1, 8], &[5, 1, 16]], false).rows, 5);
    }

    #[test]
    fn masked_calls_of_similar_lengths_are_compatible() {
        let of = |length| shape(&[&[1, length], &[1, length]], true);
        assert_eq!((of(3).key, of(3).length), (of(128).key, 3));
        assert_eq!(of(129).key, of(160).key);
        assert_ne!(of(128).key, of(129).key);
        assert_ne!(of(160).key, of(161).key);
        assert_eq!(shape(&[&[1, 5], &[1, 6]], true).length, 0);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_call_is_refused_or_its_template_fills_to_its_own_size(
            shapes in prop::collection::vec(prop::collection::vec(prop_oneof![9 => -2i64..4, 1 => any::<i64>()], 0..4), 0..4),
            masked: bool,
        ) {
            let given = layout(&shapes.iter().map(Vec::as_slice).collect::<Vec<_>>(), masked);
            if let Ok(shape) = Shape::of(&given.encode(b"").unwrap()) {
                let mut template = Layout::parse(&shape.key).unwrap().0;
                template.fill(shape.rows, shape.length);
                prop_assert!(shape.size <= MAX_BYTES);
                prop_assert_eq!(template.offsets().unwrap(), given.offsets().unwrap());
            } else {
                prop_assert!(shapes.iter().flatten().any(|length| !(0..4).contains(length)));
            }
        }
    }
}

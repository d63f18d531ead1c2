//! Reading a `ModelInfer` request within limits. An error is a sentence for the caller.
//!
//! A generated decoder builds every repeated field before anyone can count it, and two bytes of a request can become
//! hundreds. This one counts as it goes, and leaves contents where they lie.

use gpuslice_api::DataType;
use prost::bytes::{Buf, BufMut, Bytes};
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint};
use prost::{DecodeError, Message};

/// The largest request, once it is decompressed, and the most that its typed contents take in their raw form.
pub const MAX_MESSAGE: usize = 64 << 20;
const MAX_TENSORS: usize = 256;
const MAX_NAME: usize = 100;
const MAX_ID: usize = 64 << 10;
/// numpy takes no more.
const MAX_AXES: usize = 32;
const UNSERVED: [&str; 2] = ["classification", "shared_memory_region"];

/// A message as it came.
#[derive(Debug, Default)]
pub struct Encoded(Bytes);

impl Message for Encoded {
    fn merge(&mut self, mut buffer: impl Buf) -> Result<(), DecodeError> {
        self.0 = buffer.copy_to_bytes(buffer.remaining());
        Ok(())
    }

    fn merge_field(
        &mut self,
        tag: u32,
        kind: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        prost::encoding::skip_field(kind, tag, buffer, context)
    }

    fn encode_raw(&self, buffer: &mut impl BufMut) {
        buffer.put_slice(&self.0);
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

#[derive(Default)]
pub struct Call {
    pub model: String,
    pub version: String,
    pub id: String,
    pub inputs: Vec<Input>,
    pub outputs: Vec<Wanted>,
    pub raw: Vec<Bytes>,
}

#[derive(Default)]
pub struct Input {
    pub name: String,
    pub datatype: String,
    pub shape: Vec<i64>,
    /// The typed contents, still encoded.
    elements: Bytes,
}

#[derive(Default)]
pub struct Wanted {
    pub name: String,
    /// An option that was given, and that the engine does not serve.
    pub unserved: Option<&'static str>,
}

impl Call {
    pub fn read(Encoded(message): Encoded) -> Result<Self, String> {
        let mut call = Self::default();
        each_field(message, |tag, value| {
            match tag {
                1 => call.model = text(value, MAX_NAME, "the model's name")?,
                2 => call.version = text(value, MAX_NAME, "the model's version")?,
                3 => call.id = text(value, MAX_ID, "the call's id")?,
                5 => push(&mut call.inputs, Input::read(value)?, MAX_TENSORS, "inputs")?,
                6 => push(&mut call.outputs, Wanted::read(value)?, MAX_TENSORS, "outputs")?,
                7 => push(&mut call.raw, value, MAX_TENSORS, "raw contents")?,
                _ => {}
            }
            Ok(())
        })?;
        Ok(call)
    }
}

impl Input {
    fn read(message: Bytes) -> Result<Self, String> {
        let mut input = Self::default();
        each_field(message, |tag, value| {
            match tag {
                1 => input.name = text(value, MAX_NAME, "an input's name")?,
                2 => input.datatype = text(value, MAX_NAME, "an input's type")?,
                3 => each_varint(value, |length| {
                    push(&mut input.shape, length as i64, MAX_AXES, "axes in an input")
                })?,
                5 => input.elements = value,
                _ => {}
            }
            Ok(())
        })?;
        Ok(input)
    }

    /// The raw form of its typed contents, whose size is deducted from `room`. Narrow integers travel as wide ones.
    pub fn pack(&self, data_type: DataType, room: &mut usize) -> Result<Bytes, String> {
        let field = match data_type.name {
            "BOOL" => 1,
            "INT8" | "INT16" | "INT32" => 2,
            "INT64" => 3,
            "UINT8" | "UINT16" | "UINT32" => 4,
            "UINT64" => 5,
            "FP32" => 6,
            "FP64" => 7,
            "BYTES" => 8,
            other => return Err(format!("{other} travels only as raw contents")),
        };
        let size = data_type.size.unwrap_or(0) as usize;
        let each_piece = |take: &mut dyn FnMut(&[u8])| {
            each_field(self.elements.clone(), |tag, value| {
                match tag {
                    _ if tag != field => {}
                    6 | 7 => take(&value),
                    8 => [&(value.len() as u32).to_le_bytes()[..], &value].into_iter().for_each(&mut *take),
                    _ => each_varint(value, |number| {
                        take(&if tag == 1 { number.min(1) } else { number }.to_le_bytes()[..size]);
                        Ok(())
                    })?,
                }
                Ok(())
            })
        };
        let mut total = 0;
        each_piece(&mut |piece| total += piece.len())?;
        *room = room
            .checked_sub(total)
            .ok_or_else(|| format!("the call's contents pass {MAX_MESSAGE} bytes, the limit"))?;
        let mut packed = Vec::with_capacity(total);
        each_piece(&mut |piece| packed.extend_from_slice(piece))?;
        Ok(packed.into())
    }
}

impl Wanted {
    fn read(message: Bytes) -> Result<Self, String> {
        let mut wanted = Self::default();
        each_field(message, |tag, value| match tag {
            1 => text(value, MAX_NAME, "an output's name").map(|name| wanted.name = name),
            2 => each_field(value, |tag, key| {
                let found = UNSERVED.into_iter().find(|option| tag == 1 && key == option.as_bytes());
                wanted.unserved = wanted.unserved.or(found);
                Ok(())
            }),
            _ => Ok(()),
        })?;
        Ok(wanted)
    }
}

/// Gives each field's number and bytes. One number is then the same as a packed list of one.
fn each_field(
    mut message: Bytes,
    mut take: impl FnMut(u32, Bytes) -> Result<(), String>,
) -> Result<(), String> {
    while !message.is_empty() {
        let (tag, kind) = decode_key(&mut message).map_err(malformed)?;
        let length = match kind {
            WireType::Varint => 1 + message.iter().take_while(|byte| **byte >= 0x80).count(),
            WireType::ThirtyTwoBit => 4,
            WireType::SixtyFourBit => 8,
            WireType::LengthDelimited => decode_varint(&mut message).map_err(malformed)? as usize,
            WireType::StartGroup | WireType::EndGroup => return Err(malformed("it has a group")),
        };
        if length > message.len() {
            return Err(malformed("it is cut short"));
        }
        take(tag, message.split_to(length))?;
    }
    Ok(())
}

fn each_varint(mut packed: Bytes, mut take: impl FnMut(u64) -> Result<(), String>) -> Result<(), String> {
    while !packed.is_empty() {
        take(decode_varint(&mut packed).map_err(malformed)?)?;
    }
    Ok(())
}

fn text(value: Bytes, most: usize, what: &str) -> Result<String, String> {
    if value.len() > most {
        return Err(format!("{what} has {} bytes, and the limit is {most}", value.len()));
    }
    String::from_utf8(value.into()).map_err(|_| format!("{what} is not UTF-8"))
}

fn push<T>(list: &mut Vec<T>, item: T, most: usize, what: &str) -> Result<(), String> {
    list.push(item);
    if list.len() > most { Err(format!("the call has over {most} {what}, the limit")) } else { Ok(()) }
}

fn malformed(cause: impl std::fmt::Display) -> String {
    format!("the request is malformed: {cause}")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use prost::encoding::{bool, bytes, double, float, int32, int64, uint32, uint64};

    use super::*;

    fn field(tag: u32, value: impl AsRef<[u8]>) -> Vec<u8> {
        let mut message = Vec::new();
        bytes::encode(tag, &value.as_ref().to_vec(), &mut message);
        message
    }

    fn read(message: &[u8]) -> Result<Call, String> {
        Call::read(Encoded::decode(message).unwrap())
    }

    fn pack(data_type: &str, mut room: usize, encode: impl Fn(&mut Vec<u8>)) -> Result<Vec<u8>, String> {
        let mut elements = Vec::new();
        encode(&mut elements);
        let call = read(&field(5, field(5, elements)))?;
        call.inputs[0].pack(DataType::named(data_type)?, &mut room).map(Vec::from)
    }

    #[test]
    fn a_request_is_read_and_its_unknown_fields_are_skipped() {
        let mut input = [field(1, "x"), field(2, "FP32")].concat();
        int64::encode_packed(3, &[2, 300], &mut input);
        int64::encode(3, &-1, &mut input);
        let wanted = [field(1, "y"), field(2, field(1, "classification"))].concat();
        let mut message = [field(1, "net"), field(2, "1"), field(3, "id"), field(4, "ignored")].concat();
        double::encode(99, &1.0, &mut message);
        message.extend([field(5, input), field(6, wanted), field(7, "raw")].concat());

        let Call { model, version, id, inputs, outputs, raw } = read(&message).unwrap();
        assert_eq!(
            [&model, &version, &id, &inputs[0].name, &inputs[0].datatype],
            ["net", "1", "id", "x", "FP32"]
        );
        assert_eq!(inputs[0].shape, [2, 300, -1]);
        assert_eq!((&*outputs[0].name, outputs[0].unserved), ("y", Some("classification")));
        assert_eq!(raw, ["raw"]);
    }

    #[test]
    fn typed_contents_take_their_raw_form_whether_or_not_they_are_packed() {
        let raw = |data_type, encode: fn(&mut Vec<u8>)| pack(data_type, 100, encode).unwrap();
        assert_eq!(raw("BOOL", |to| bool::encode_packed(1, &[true, false], to)), [1, 0]);
        assert_eq!(raw("INT16", |to| int32::encode_packed(2, &[-2, 258], to)), [254, 255, 2, 1]);
        assert_eq!(raw("INT8", |to| int32::encode_repeated(2, &[-1, 3], to)), [255, 3]);
        assert_eq!(raw("INT64", |to| int64::encode(3, &i64::MIN, to)), i64::MIN.to_le_bytes());
        assert_eq!(raw("UINT8", |to| uint32::encode_packed(4, &[200], to)), [200]);
        assert_eq!(raw("UINT64", |to| uint64::encode(5, &u64::MAX, to)), [255; 8]);
        assert_eq!(raw("FP32", |to| float::encode(6, &1.5, to)), 1.5f32.to_le_bytes());
        assert_eq!(raw("FP64", |to| double::encode_packed(7, &[1.5], to)), 1.5f64.to_le_bytes());
        assert_eq!(
            raw("BYTES", |to| to.extend([field(8, "ab"), field(8, "")].concat())),
            b"\x02\0\0\0ab\0\0\0\0"
        );
        assert_eq!(pack("FP16", 100, |_| ()), Err("FP16 travels only as raw contents".into()));
    }

    #[test]
    fn contents_that_would_grow_past_the_room_are_refused() {
        let two = |to: &mut Vec<u8>| int64::encode_packed(3, &[0, 0], to);
        assert_eq!(pack("INT64", 16, two), Ok(vec![0; 16]));
        assert!(pack("INT64", 15, two).unwrap_err().contains("the limit"));
    }

    #[test]
    fn a_request_that_passes_a_limit_or_is_malformed_is_refused_with_the_cause() {
        assert_eq!(read(&field(5, "").repeat(MAX_TENSORS)).unwrap().inputs.len(), MAX_TENSORS);
        for (message, cause) in [
            (field(5, "").repeat(MAX_TENSORS + 1), "over 256 inputs"),
            (field(6, "").repeat(MAX_TENSORS + 1), "over 256 outputs"),
            (field(7, "").repeat(MAX_TENSORS + 1), "over 256 raw contents"),
            (field(5, field(3, [1; MAX_AXES + 1])), "over 32 axes"),
            (field(1, [b'n'; MAX_NAME + 1]), "the model's name has 101 bytes"),
            (field(3, [0xff]), "the call's id is not UTF-8"),
            (field(7, "raw")[..4].to_vec(), "cut short"),
            (vec![0x08, 0x80], "cut short"),
            (vec![0x0b], "a group"),
        ] {
            let problem = read(&message).err().unwrap();
            assert!(problem.contains(cause), "{problem}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_contents_are_refused_or_grow_eightfold_at_most(
            pieces in prop::collection::vec((1u32..9, prop::collection::vec(any::<u8>(), 0..12)), 0..6),
            junk in prop::collection::vec(any::<u8>(), 0..3),
        ) {
            let elements: Vec<u8> = pieces.iter().flat_map(|(tag, value)| field(*tag, value)).chain(junk).collect();
            for data_type in DataType::ALL {
                if let Ok(raw) = pack(data_type.name, MAX_MESSAGE, |to| to.extend(&elements)) {
                    prop_assert!(raw.len() <= 8 * elements.len());
                }
            }
        }
    }
}

//! Between the protocol's tensors and a segment's leaves. An error is a sentence for the caller.

use gpuslice_api::{DataType, TensorSpec};
use prost::bytes::Bytes;

use super::protocol::Tensor;
use super::request::{Input, MAX_MESSAGE, Wanted};
use crate::layout::Leaf;

/// A call's inputs, in the order of `declared` if there is one.
pub fn read(
    tensors: Vec<Input>,
    raw: Vec<Bytes>,
    declared: &[TensorSpec],
) -> Result<Vec<(Leaf, Bytes)>, String> {
    if tensors.is_empty() {
        return Err("the call has no inputs".into());
    }
    if !raw.is_empty() && raw.len() != tensors.len() {
        return Err(format!("the call has {} inputs, and raw contents for {}", tensors.len(), raw.len()));
    }
    for (at, Input { name, .. }) in tensors.iter().enumerate() {
        if tensors[..at].iter().any(|earlier| earlier.name == *name) {
            return Err(format!("the input {name:?} is given twice"));
        }
    }
    let mut raw = raw.into_iter();
    let mut inputs: Vec<_> = tensors.into_iter().map(|tensor| (tensor, raw.next())).collect();
    if !declared.is_empty() {
        check_against(declared, inputs.iter().map(|(tensor, _)| tensor))?;
        inputs.sort_by_key(|(tensor, _)| declared.iter().position(|spec| spec.name == tensor.name));
    }
    let mut room = MAX_MESSAGE;
    let named = |(tensor, raw): (Input, _)| {
        let name = tensor.name.clone();
        leaf(tensor, raw, &mut room).map_err(|problem| format!("the input {name:?}: {problem}"))
    };
    inputs.into_iter().map(named).collect()
}

/// The results that were `wanted`, or all.
pub fn write(
    results: Vec<(Leaf, Vec<u8>)>,
    wanted: &[Wanted],
) -> Result<(Vec<Tensor>, Vec<Vec<u8>>), String> {
    let mut outputs = Vec::new();
    for (leaf, content) in results {
        let name = leaf.name.unwrap_or_default();
        let python = if leaf.strings.is_some() { "bytes" } else { &leaf.dtype };
        let data_type = DataType::ALL.into_iter().find(|known| known.python == python);
        let data_type =
            data_type.ok_or_else(|| format!("the protocol has no type for {name:?}, which is {python}"))?;
        let shape = leaf.strings.unwrap_or(leaf.shape);
        outputs.push((Tensor { name, datatype: data_type.name.into(), shape }, content));
    }
    if wanted.is_empty() {
        return Ok(outputs.into_iter().unzip());
    }
    let names = outputs.iter().map(|(tensor, _)| tensor.name.as_str()).collect::<Vec<_>>().join(", ");
    let mut choose = |Wanted { name, unserved }: &Wanted| {
        if let Some(option) = unserved {
            return Err(format!("the option {option} is not supported"));
        }
        let at = outputs.iter().position(|(tensor, _)| tensor.name == *name);
        at.map(|at| outputs.swap_remove(at)).ok_or_else(|| {
            format!("the model has no output {name:.100?}; it has {names}, to ask for once each")
        })
    };
    wanted.iter().map(&mut choose).collect()
}

fn check_against<'a>(
    declared: &[TensorSpec],
    tensors: impl Iterator<Item = &'a Input> + Clone,
) -> Result<(), String> {
    let all = || declared.iter().map(TensorSpec::to_string).collect::<Vec<_>>().join(", ");
    for Input { name, datatype, shape, .. } in tensors.clone() {
        let spec = declared.iter().find(|spec| spec.name == *name);
        let spec = spec.ok_or_else(|| format!("the model has no input {name:?}; it takes {}", all()))?;
        let fits = shape.len() == spec.shape.len()
            && shape.iter().zip(&spec.shape).all(|(given, declared)| [*given, -1].contains(declared));
        if !fits || DataType::named(datatype) != Ok(spec.data_type) {
            return Err(format!("the model takes {spec}, and was given {datatype}{shape:?}"));
        }
    }
    let missing = declared.iter().find(|spec| tensors.clone().all(|tensor| tensor.name != spec.name));
    missing.map_or(Ok(()), |spec| {
        Err(format!("the input {:?} is missing; the model takes {}", spec.name, all()))
    })
}

/// Typed contents may take `room` bytes in their raw form, and what they take is deducted.
fn leaf(input: Input, raw: Option<Bytes>, room: &mut usize) -> Result<(Leaf, Bytes), String> {
    let data_type = DataType::named(&input.datatype)?;
    let content = raw.map_or_else(|| input.pack(data_type, room), Ok)?;
    let Input { name, datatype, shape, .. } = input;
    let itemsize = data_type.size.unwrap_or(1) as u8;
    let mut leaf = Leaf {
        kind: "array".into(),
        dtype: data_type.python.into(),
        itemsize,
        shape,
        name: Some(name),
        strings: None,
    };
    let needed = leaf.bytes().map_err(|error| error.to_string())?;
    let (given, unit) = match data_type.size {
        Some(_) => (content.len() as u64, "bytes"),
        None => (count_strings(&content).ok_or("its last string is cut short")?, "strings"),
    };
    if given != needed {
        return Err(format!("{datatype}{:?} is {needed} {unit}, and {given} were sent", leaf.shape));
    }
    if data_type.size.is_none() {
        leaf.strings = Some(std::mem::replace(&mut leaf.shape, vec![content.len() as i64]));
        (leaf.kind, leaf.dtype) = ("strings".into(), "uint8".into());
    }
    Ok((leaf, content))
}

/// Each string is its length in four bytes, and then itself.
fn count_strings(mut content: &[u8]) -> Option<u64> {
    let mut count = 0;
    while !content.is_empty() {
        let (length, rest) = content.split_first_chunk()?;
        (content, count) = (rest.get(u32::from_le_bytes(*length) as usize..)?, count + 1);
    }
    Some(count)
}

//! Edits of JSON that make what is missing on the way.

use serde_json::{Value, json};

use crate::count;

const BOUNDS: [&str; 2] = ["limits", "requests"];

/// Sets a container's limit and request of an extended resource.
pub fn request(container: &mut Value, resource: &str, amount: u64) {
    for bound in BOUNDS {
        *field(field(field(container, "resources"), bound), resource) = count::format(amount).into();
    }
}

/// Takes both away.
pub fn withdraw(container: &mut Value, resource: &str) {
    for bound in BOUNDS {
        remove(container, &format!("/resources/{bound}"), resource);
    }
}

pub fn annotate(pod: &mut Value, name: &str, value: &str) {
    *field(field(field(pod, "metadata"), "annotations"), name) = value.into();
}

/// Removes `key` from the object at `pointer`, if there is one.
pub fn remove(root: &mut Value, pointer: &str, key: &str) {
    if let Some(object) = root.pointer_mut(pointer).and_then(Value::as_object_mut) {
        object.remove(key);
    }
}

/// Appends `item` to a list, unless one with the same `identity` is there.
pub fn add(owner: &mut Value, key: &str, identity: &str, item: Value) {
    let items = list(owner, key);
    position_or_insert(items, items.len(), identity, item);
}

pub fn position_or_insert(items: &mut Vec<Value>, place: usize, identity: &str, item: Value) -> usize {
    items.iter().position(|other| other[identity] == item[identity]).unwrap_or_else(|| {
        items.insert(place, item);
        place
    })
}

pub fn field<'a>(owner: &'a mut Value, key: &str) -> &'a mut Value {
    if !owner.is_object() {
        *owner = json!({});
    }
    &mut owner[key]
}

pub fn list<'a>(owner: &'a mut Value, key: &str) -> &'a mut Vec<Value> {
    let value = field(owner, key);
    if !value.is_array() {
        *value = json!([]);
    }
    value.as_array_mut().expect("it was just made an array")
}

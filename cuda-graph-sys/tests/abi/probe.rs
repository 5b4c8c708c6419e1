//! Writes a Rust program that prints, as C expressions, every layout and value in the bindings.

use std::collections::{HashMap, HashSet};

use syn::{Field, ImplItem, Item, Type};

const TYPES: &str = include_str!(concat!(env!("OUT_DIR"), "/types.rs"));

/// The program's source. `header` is the preprocessed C, which tells tags from typedefs.
pub fn program(header: &str) -> String {
    let file = syn::parse_file(TYPES).expect("the bindings are Rust");
    let mut probe = Probe {
        records: HashMap::new(),
        facts: Vec::new(),
    };
    for item in &file.items {
        match item {
            Item::Struct(item) => probe
                .records
                .insert(item.ident.to_string(), item.fields.iter().collect()),
            Item::Union(item) => probe
                .records
                .insert(item.ident.to_string(), item.fields.named.iter().collect()),
            _ => None,
        };
    }

    let words: Vec<_> = header
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|w| !w.is_empty())
        .collect();
    let pairs: HashSet<_> = words.windows(2).map(|pair| (pair[0], pair[1])).collect();
    for (name, fields) in probe.records.clone() {
        let is_opaque = fields
            .iter()
            .any(|field| field.ident.as_ref().is_some_and(|name| name == "_unused"));
        if is_opaque || is_invented(&name) {
            continue;
        }
        let tag = ["struct", "union", "enum"]
            .into_iter()
            .find(|tag| pairs.contains(&(tag, &name)));
        let in_c = format!("{} {name}", tag.unwrap_or_default());
        probe.equal(format!("sizeof({in_c})"), format!("size_of::<{name}>()"));
        probe.equal(format!("_Alignof({in_c})"), format!("align_of::<{name}>()"));
        probe.fields(&name, (&name, ""), (&in_c, ""));
    }
    for item in &file.items {
        probe.constants(item);
    }

    format!(
        "#![allow(warnings)]\n{TYPES}\n\
         fn size<T, F>(_: fn(*const T) -> *const F) -> usize {{ size_of::<F>() }}\n\
         fn fact(c: &str, value: i128) {{ println!(\"({{c}}) == {{value}}\"); }}\n\
         fn main() {{\n{}}}",
        probe.facts.concat()
    )
}

struct Probe<'a> {
    records: HashMap<String, Vec<&'a Field>>,
    facts: Vec<String>,
}

impl Probe<'_> {
    fn equal(&mut self, c: String, rust: String) {
        self.facts.push(format!("fact({c:?}, ({rust}) as i128);\n"));
    }

    /// Covers the fields of `record`, which each language reaches by an outer type and a path.
    fn fields(
        &mut self,
        record: &str,
        (rust_type, rust_path): (&str, &str),
        (c_type, c_path): (&str, &str),
    ) {
        for field in self.records[record].clone() {
            let Some(name) = field.ident.as_ref().map(ToString::to_string) else {
                continue;
            };
            let rust = format!("{rust_path}{name}");
            let mut inner_c_path = c_path.to_owned();
            if !is_invented(&name) {
                let c = format!("{c_path}{}", c_name(&name));
                self.equal(
                    format!("offsetof({c_type}, {c})"),
                    format!("core::mem::offset_of!({rust_type}, {rust})"),
                );
                self.equal(
                    format!("sizeof((({c_type} *)0)->{c})"),
                    format!("size(|p: *const {rust_type}| unsafe {{ &raw const (*p).{rust} }})"),
                );
                inner_c_path = format!("{c}.");
            }
            if let Some(inner) = type_name(&field.ty).filter(|name| name.contains("__bindgen_ty_"))
            {
                self.fields(
                    &inner,
                    (rust_type, &format!("{rust}.")),
                    (c_type, &inner_c_path),
                );
            }
        }
    }

    fn constants(&mut self, item: &Item) {
        match item {
            Item::Const(item) if type_name(&item.ty).is_some_and(|name| !is_invented(&name)) => {
                self.equal(item.ident.to_string(), item.ident.to_string());
            }
            Item::Impl(block) => {
                for item in &block.items {
                    if let (ImplItem::Const(item), Some(owner)) = (item, type_name(&block.self_ty))
                    {
                        self.equal(item.ident.to_string(), format!("{owner}::{}.0", item.ident));
                    }
                }
            }
            _ => {}
        }
    }
}

/// Whether bindgen made the name up, for padding, bit fields or an anonymous member.
fn is_invented(name: &str) -> bool {
    ["_bindgen", "__Bindgen", "_bitfield"]
        .iter()
        .any(|mark| name.contains(mark))
}

/// Takes off the `_` that bindgen appends to Rust's keywords.
fn c_name(field: &str) -> &str {
    let is_keyword = |word: &&str| syn::parse_str::<syn::Ident>(word).is_err();
    field.strip_suffix('_').filter(is_keyword).unwrap_or(field)
}

fn type_name(ty: &Type) -> Option<String> {
    let Type::Path(ty) = ty else { return None };
    Some(ty.path.get_ident()?.to_string())
}

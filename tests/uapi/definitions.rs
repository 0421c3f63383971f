//! Reads what a source file defines. An item that it cannot read is an error, never skipped.

use std::collections::HashMap;

use proc_macro2::Span;
use syn::ext::IdentExt;
use syn::parse::{ParseStream, Parser};
use syn::{Attribute, BinOp, Error, Expr, FieldsNamed, Ident, Item, Lit, LitInt, LitStr, Macro};
use syn::{Result, Token, Type, Visibility, braced, parenthesized};

#[derive(Default)]
pub(crate) struct Definitions {
    /// Constants by `NAME`; flags, variants and associated constants by `Type::NAME`.
    pub(crate) values: HashMap<String, u64>,
    pub(crate) structs: Vec<Struct>,
    pub(crate) commands: Vec<Command>,
    /// Structs that name no counterpart in C.
    pub(crate) other_structs: Vec<String>,
}

pub(crate) struct Struct {
    pub(crate) name: String,
    pub(crate) c_name: String,
    /// The compiler has checked this, and that there is no padding.
    pub(crate) size: u64,
    pub(crate) fields: Vec<(String, u64)>,
}

pub(crate) struct Command {
    pub(crate) request: String,
    pub(crate) verb: String,
    pub(crate) number: u64,
    pub(crate) has_reply: bool,
}

impl Definitions {
    /// Reads every item of a file.
    pub(crate) fn read_all(&mut self, source: &str) -> Result<()> {
        syn::parse_file(source)?.items.iter().try_for_each(|item| self.item(item))
    }

    /// Reads only a file's enums and its tables of commands and errnos.
    pub(crate) fn read_tables(&mut self, source: &str) -> Result<()> {
        let is_table = |item: &&Item| {
            matches!(item, Item::Enum(_) | Item::Macro(syn::ItemMacro { ident: None, .. }))
        };
        syn::parse_file(source)?.items.iter().filter(is_table).try_for_each(|item| self.item(item))
    }

    fn item(&mut self, item: &Item) -> Result<()> {
        match item {
            Item::Const(constant) => self.define(constant.ident.to_string(), &constant.expr),
            Item::Enum(item) => item.variants.iter().try_for_each(|variant| {
                let name = format!("{}::{}", item.ident, variant.ident);
                variant.discriminant.as_ref().map_or(Ok(()), |(_, value)| self.define(name, value))
            }),
            Item::Impl(block) => block.items.iter().try_for_each(|item| match item {
                // One that is built from others, as `Access::READ_WRITE` is, says nothing new.
                syn::ImplItem::Const(constant) if !matches!(constant.expr, Expr::MethodCall(_)) => {
                    let name = format!("{}::{}", type_name(&block.self_ty), constant.ident);
                    self.define(name, &constant.expr)
                }
                _ => Ok(()),
            }),
            Item::Struct(item) => {
                self.other_structs.push(item.ident.to_string());
                Ok(())
            }
            Item::Macro(item) if item.ident.is_none() => self.invocation(&item.mac),
            Item::Macro(_) | Item::Use(_) | Item::Fn(_) => Ok(()),
            Item::Mod(module) if module.content.is_none() || module.ident == "tests" => Ok(()),
            _ => Err(unreadable("an item of a new kind")),
        }
    }

    fn invocation(&mut self, invocation: &Macro) -> Result<()> {
        let read_entry = match last_name(&invocation.path).as_str() {
            "wire_structs" => Self::wire_struct,
            "bitflags" => Self::flags,
            "commands" => Self::command,
            "errnos" => Self::errno,
            other => return Err(unreadable(other)),
        };
        let read_entries = |input: ParseStream<'_>| {
            while !input.is_empty() {
                input.call(Attribute::parse_outer)?;
                read_entry(self, input)?;
            }
            Ok(())
        };
        read_entries.parse2(invocation.tokens.clone())
    }

    /// `struct Name("c_name", size) { fields }`
    fn wire_struct(&mut self, input: ParseStream<'_>) -> Result<()> {
        let (_, name): (Token![struct], Ident) = (input.parse()?, input.parse()?);
        let head;
        parenthesized!(head in input);
        let (c_name, _, size): (LitStr, Token![,], LitInt) =
            (head.parse()?, head.parse()?, head.parse()?);
        let fields = input.parse::<FieldsNamed>()?.named.into_iter().map(|field| {
            Ok((field.ident.expect("it is named").unraw().to_string(), self.size_of(&field.ty)?))
        });
        let (fields, size) = (fields.collect::<Result<_>>()?, size.base10_parse()?);
        self.structs.push(Struct { name: name.to_string(), c_name: c_name.value(), size, fields });
        Ok(())
    }

    /// `pub struct Name: type { const FLAG = value; }`
    fn flags(&mut self, input: ParseStream<'_>) -> Result<()> {
        let (_, _, name): (Visibility, Token![struct], Ident) =
            (input.parse()?, input.parse()?, input.parse()?);
        let _: (Token![:], Ident) = (input.parse()?, input.parse()?);
        let body;
        braced!(body in input);
        while !body.is_empty() {
            body.call(Attribute::parse_outer)?;
            body.parse::<Token![const]>()?;
            let (flag, value) = self.assignment(&body)?;
            body.parse::<Token![;]>()?;
            self.values.insert(format!("{name}::{flag}"), value);
        }
        Ok(())
    }

    /// `Request = number, "verb" => Reply, Private;`
    fn command(&mut self, input: ParseStream<'_>) -> Result<()> {
        let (request, number) = self.assignment(input)?;
        let (_, verb): (Token![,], LitStr) = (input.parse()?, input.parse()?);
        let (_, reply): (Token![=>], Type) = (input.parse()?, input.parse()?);
        let _: (Option<Token![,]>, Option<Ident>, Token![;]) =
            (input.parse()?, input.parse()?, input.parse()?);
        let has_reply = !matches!(reply, Type::Tuple(_));
        self.commands.push(Command { request, verb: verb.value(), number, has_reply });
        Ok(())
    }

    /// `NAME = number, "meaning";`
    fn errno(&mut self, input: ParseStream<'_>) -> Result<()> {
        let (name, number) = self.assignment(input)?;
        let _: (Token![,], LitStr, Token![;]) = (input.parse()?, input.parse()?, input.parse()?);
        self.values.insert(format!("Errno::{name}"), number);
        Ok(())
    }

    fn assignment(&self, input: ParseStream<'_>) -> Result<(String, u64)> {
        let (name, _, value): (Ident, Token![=], Expr) =
            (input.parse()?, input.parse()?, input.parse()?);
        Ok((name.to_string(), self.evaluate(&value)?))
    }

    fn define(&mut self, name: String, value: &Expr) -> Result<()> {
        let value = self.evaluate(value).map_err(|_| unreadable(&name))?;
        self.values.insert(name, value);
        Ok(())
    }

    fn evaluate(&self, expression: &Expr) -> Result<u64> {
        let value = match expression {
            Expr::Lit(syn::ExprLit { lit: Lit::Int(number), .. }) => Some(number.base10_parse()?),
            Expr::Path(name) => self.values.get(&last_name(&name.path)).copied(),
            Expr::Paren(inner) => Some(self.evaluate(&inner.expr)?),
            Expr::Call(newtype) if newtype.args.len() == 1 => {
                Some(self.evaluate(&newtype.args[0])?)
            }
            Expr::Binary(binary) => {
                let (left, right) = (self.evaluate(&binary.left)?, self.evaluate(&binary.right)?);
                match binary.op {
                    BinOp::Shl(_) => Some(left << right),
                    BinOp::BitOr(_) => Some(left | right),
                    _ => None,
                }
            }
            _ => None,
        };
        value.ok_or_else(|| unreadable("an expression"))
    }

    fn size_of(&self, field: &Type) -> Result<u64> {
        if let Type::Array(array) = field {
            return Ok(self.size_of(&array.elem)? * self.evaluate(&array.len)?);
        }
        let name = type_name(field);
        let bits = name.strip_prefix(['u', 'i']).and_then(|bits| bits.parse::<u64>().ok());
        let nested =
            || self.structs.iter().rfind(|other| other.name == name).map(|other| other.size);
        bits.map(|bits| bits / 8).or_else(nested).ok_or_else(|| unreadable(&name))
    }
}

fn last_name(path: &syn::Path) -> String {
    path.segments.last().map(|segment| segment.ident.to_string()).unwrap_or_default()
}

fn type_name(name: &Type) -> String {
    if let Type::Path(name) = name { last_name(&name.path) } else { String::new() }
}

fn unreadable(what: &str) -> Error {
    Error::new(Span::call_site(), format!("teach tests/uapi/definitions.rs to read {what}"))
}

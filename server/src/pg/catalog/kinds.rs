//! The types of a catalog query's expressions. SQLite has no booleans and no arrays, and clients need both.

use std::collections::HashMap;

use sqlparser::ast::{
    self, AccessExpr, BinaryOperator, Expr, FunctionArguments, SelectItem, SetExpr, UnaryOperator, Value,
};
use tidemill_model::syntax::{folded, parts};

use super::content::column_kind;
use super::functions;

#[derive(Debug, Clone, PartialEq)]
pub enum Kind {
    Truth,
    Integer,
    Real,
    Text,
    Array(Box<Kind>),
    /// An array of integers that counts from 0, and is written with spaces.
    Vector,
    Unknown,
}

/// The kinds of the aliases that have been seen, which hide the catalog's columns.
#[derive(Default)]
pub struct Kinds(pub HashMap<String, Kind>);

pub fn arguments(function: &ast::Function) -> Vec<&Expr> {
    let FunctionArguments::List(list) = &function.args else { return Vec::new() };
    list.args.iter().filter_map(argument).collect()
}

pub fn argument(argument: &ast::FunctionArg) -> Option<&Expr> {
    if let ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(expr)) = argument { Some(expr) } else { None }
}

pub fn type_name(data_type: &ast::DataType) -> String {
    data_type.to_string().to_ascii_lowercase().replace("pg_catalog.", "").replace('"', "")
}

pub fn of_type(name: &str) -> Kind {
    match name.split('(').next().unwrap_or_default() {
        _ if name.ends_with("[]") => Kind::Array(Box::new(of_type(name.trim_end_matches("[]")))),
        "bool" | "boolean" => Kind::Truth,
        "oid" | "int" | "int2" | "int4" | "int8" | "smallint" | "integer" | "bigint" => Kind::Integer,
        "real" | "float" | "float4" | "float8" | "double precision" | "numeric" | "decimal" => Kind::Real,
        name if name.starts_with("reg") => Kind::Unknown,
        _ => Kind::Text,
    }
}

pub fn first_select(body: &SetExpr) -> Option<&ast::Select> {
    match body {
        SetExpr::Select(select) => Some(select),
        SetExpr::Query(query) => first_select(&query.body),
        SetExpr::SetOperation { left, .. } => first_select(left),
        _ => None,
    }
}

impl Kind {
    fn item(self) -> Self {
        match self {
            Self::Array(item) => *item,
            Self::Vector => Self::Integer,
            _ => Self::Unknown,
        }
    }
}

impl Kinds {
    pub fn named(&self, name: &str) -> Kind {
        self.0.get(name).or_else(|| column_kind(name)).cloned().unwrap_or(Kind::Unknown)
    }

    /// `None` for a `*`.
    pub fn of_item(&self, item: &SelectItem) -> Option<Kind> {
        if let SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } = item {
            Some(self.of(expr))
        } else {
            None
        }
    }

    fn of_query(&self, query: &ast::Query) -> Kind {
        first_select(&query.body).and_then(|select| self.of_item(select.projection.first()?)).unwrap_or(Kind::Unknown)
    }

    fn first_known<'a>(&self, exprs: impl IntoIterator<Item = &'a Expr>) -> Kind {
        exprs.into_iter().map(|expr| self.of(expr)).find(|kind| *kind != Kind::Unknown).unwrap_or(Kind::Unknown)
    }

    fn of_call(&self, call: &ast::Function) -> Kind {
        let (name, given) = (parts(&call.name).pop().unwrap_or_default(), || self.first_known(arguments(call)));
        match (name.as_str(), &call.args) {
            ("array", FunctionArguments::Subquery(query)) => Kind::Array(Box::new(self.of_query(query))),
            ("array_agg", _) => Kind::Array(Box::new(given())),
            ("unnest", _) => given().item(),
            ("min" | "max" | "coalesce" | "nullif" | "sum" | "abs", _) => given(),
            ("bool_and" | "bool_or", _) => Kind::Truth,
            ("count" | "row_number" | "length" | "generate_series" | "generate_subscripts", _) => Kind::Integer,
            _ => functions::kind(&name),
        }
    }

    pub fn of(&self, expr: &Expr) -> Kind {
        use BinaryOperator as B;
        match expr {
            Expr::Identifier(name) => self.named(&folded(name)),
            Expr::CompoundIdentifier(names) => names.last().map_or(Kind::Unknown, |name| self.named(&folded(name))),
            Expr::Nested(inner)
            | Expr::Collate { expr: inner, .. }
            | Expr::UnaryOp { op: UnaryOperator::Minus, expr: inner } => self.of(inner),
            Expr::Value(value) => match &value.value {
                Value::Boolean(_) => Kind::Truth,
                Value::Number(digits, _) => {
                    if digits.contains('.') {
                        Kind::Real
                    } else {
                        Kind::Integer
                    }
                }
                Value::Null => Kind::Unknown,
                _ => Kind::Text,
            },
            Expr::Cast { data_type, .. } => of_type(&type_name(data_type)),
            Expr::Function(call) => self.of_call(call),
            Expr::Subquery(query) => self.of_query(query),
            Expr::Array(array) => Kind::Array(Box::new(self.first_known(&array.elem))),
            Expr::Case { conditions, else_result, .. } => {
                self.first_known(conditions.iter().map(|when| &when.result).chain(else_result.as_deref()))
            }
            Expr::CompoundFieldAccess { root, access_chain } => {
                access_chain.iter().fold(self.of(root), |kind, access| match access {
                    AccessExpr::Dot(field) => self.of(field),
                    AccessExpr::Subscript(_) => kind.item(),
                })
            }
            Expr::BinaryOp { op: B::StringConcat, .. } => Kind::Text,
            Expr::BinaryOp {
                left,
                op:
                    B::Plus
                    | B::Minus
                    | B::Multiply
                    | B::Divide
                    | B::Modulo
                    | B::BitwiseAnd
                    | B::BitwiseOr
                    | B::PGBitwiseShiftRight,
                ..
            } => self.of(left),
            Expr::BinaryOp { .. }
            | Expr::UnaryOp { op: UnaryOperator::Not, .. }
            | Expr::IsNull(_)
            | Expr::IsNotNull(_)
            | Expr::IsTrue(_)
            | Expr::IsDistinctFrom(..)
            | Expr::InList { .. }
            | Expr::InSubquery { .. }
            | Expr::Between { .. }
            | Expr::Like { .. }
            | Expr::ILike { .. }
            | Expr::AnyOp { .. }
            | Expr::AllOp { .. }
            | Expr::Exists { .. } => Kind::Truth,
            _ => Kind::Unknown,
        }
    }
}

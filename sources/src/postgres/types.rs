//! PostgreSQL's types as column types. What has no equal is read as the text that the server prints.

use tidemill_model::ColumnType;
use tokio_postgres::types::{Kind, Type};

#[derive(Debug, Clone)]
pub(super) struct Mapping {
    pub kind: ColumnType,
    /// The type to ask the server for, unless the column's own binary form is read.
    pub cast: Option<String>,
    pub is_uuid: bool,
    /// A `numeric` whose scale only its values can tell.
    pub is_bare_numeric: bool,
}

const DIRECT: [(Type, ColumnType); 14] = [
    (Type::BOOL, ColumnType::Boolean),
    (Type::INT2, ColumnType::SmallInt),
    (Type::INT4, ColumnType::Integer),
    (Type::INT8, ColumnType::BigInt),
    (Type::FLOAT4, ColumnType::Real),
    (Type::FLOAT8, ColumnType::Double),
    (Type::TEXT, ColumnType::Text),
    (Type::VARCHAR, ColumnType::Text),
    (Type::BYTEA, ColumnType::Binary),
    (Type::DATE, ColumnType::Date),
    (Type::TIME, ColumnType::Time),
    (Type::TIMESTAMP, ColumnType::Timestamp),
    (Type::TIMESTAMPTZ, ColumnType::TimestampTz),
    (Type::INTERVAL, ColumnType::Interval),
];

impl Mapping {
    fn direct(kind: ColumnType) -> Self {
        Self { kind, cast: None, is_uuid: false, is_bare_numeric: false }
    }

    pub fn cast_to(kind: ColumnType) -> Self {
        Self { cast: Some(kind.to_string()), ..Self::direct(kind) }
    }

    pub fn of(server_type: &Type, modifier: i32) -> Self {
        if let Some((_, kind)) = DIRECT.iter().find(|(known, _)| known == server_type) {
            return Self::direct(kind.clone());
        }
        let bare = Self { is_bare_numeric: true, ..Self::direct(ColumnType::Decimal { precision: 12, scale: 0 }) };
        match (server_type, server_type.kind()) {
            (&Type::UUID, _) => Self { is_uuid: true, ..Self::direct(ColumnType::Text) },
            (&Type::OID, _) => Self::cast_to(ColumnType::BigInt),
            (&Type::MONEY, _) => Self { cast: Some("numeric".to_owned()), ..bare },
            (&Type::NUMERIC, _) => {
                match (u8::try_from(modifier.wrapping_sub(4) >> 16), u8::try_from(modifier.wrapping_sub(4) & 0xffff)) {
                    (Ok(precision @ 1..=ColumnType::PRECISION_MAX), Ok(scale)) if scale <= precision => {
                        Self::direct(ColumnType::Decimal { precision, scale })
                    }
                    _ => bare,
                }
            }
            (_, Kind::Domain(base)) => Self::of(base, modifier),
            (_, Kind::Array(item)) => match Self::of(item, modifier) {
                Self { kind: ColumnType::List(_), .. } => Self::cast_to(ColumnType::Text),
                item => Self {
                    kind: ColumnType::List(Box::new(item.kind)),
                    cast: item.cast.map(|cast| cast + "[]"),
                    ..item
                },
            },
            _ => Self::cast_to(ColumnType::Text),
        }
    }

    /// The column as it is selected.
    pub fn select(&self, written: &str) -> String {
        self.cast.as_ref().map_or_else(|| written.to_owned(), |cast| format!("{written}::{cast}"))
    }
}

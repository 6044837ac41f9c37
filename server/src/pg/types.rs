//! PostgreSQL's types, and which of them stands for each of tidemill's.

use arrow::datatypes::DataType;
use tidemill_model::ColumnType;
use tidemill_storage::values::column_type;

pub struct PgType {
    pub oid: u32,
    pub array_oid: u32,
    pub name: &'static str,
    /// As `format_type` writes it.
    pub long_name: &'static str,
    pub size: i16,
    pub category: char,
    /// What a value of it is taken as.
    pub kind: ColumnType,
}

pub const NUMERIC: ColumnType = ColumnType::Decimal { precision: 38, scale: 10 };

const fn pg(
    oid: u32,
    array_oid: u32,
    name: &'static str,
    long_name: &'static str,
    size: i16,
    category: char,
    kind: ColumnType,
) -> PgType {
    PgType { oid, array_oid, name, long_name, size, category, kind }
}

/// The first of each kind is the one that results are sent as.
pub static TYPES: [PgType; 22] = [
    pg(16, 1000, "bool", "boolean", 1, 'B', ColumnType::Boolean),
    pg(21, 1005, "int2", "smallint", 2, 'N', ColumnType::SmallInt),
    pg(23, 1007, "int4", "integer", 4, 'N', ColumnType::Integer),
    pg(20, 1016, "int8", "bigint", 8, 'N', ColumnType::BigInt),
    pg(700, 1021, "float4", "real", 4, 'N', ColumnType::Real),
    pg(701, 1022, "float8", "double precision", 8, 'N', ColumnType::Double),
    pg(1700, 1231, "numeric", "numeric", -1, 'N', NUMERIC),
    pg(25, 1009, "text", "text", -1, 'S', ColumnType::Text),
    pg(17, 1001, "bytea", "bytea", -1, 'U', ColumnType::Binary),
    pg(1082, 1182, "date", "date", 4, 'D', ColumnType::Date),
    pg(1083, 1183, "time", "time without time zone", 8, 'D', ColumnType::Time),
    pg(1114, 1115, "timestamp", "timestamp without time zone", 8, 'D', ColumnType::Timestamp),
    pg(1184, 1185, "timestamptz", "timestamp with time zone", 8, 'D', ColumnType::TimestampTz),
    pg(1186, 1187, "interval", "interval", 16, 'T', ColumnType::Interval),
    pg(1043, 1015, "varchar", "character varying", -1, 'S', ColumnType::Text),
    pg(1042, 1014, "bpchar", "character", -1, 'S', ColumnType::Text),
    pg(19, 1003, "name", "name", 64, 'S', ColumnType::Text),
    pg(18, 1002, "char", "\"char\"", 1, 'Z', ColumnType::Text),
    pg(26, 1028, "oid", "oid", 4, 'N', ColumnType::BigInt),
    pg(114, 199, "json", "json", -1, 'U', ColumnType::Text),
    pg(3802, 3807, "jsonb", "jsonb", -1, 'U', ColumnType::Text),
    pg(2950, 2951, "uuid", "uuid", 16, 'U', ColumnType::Text),
];

/// The type, and whether `oid` is that of its arrays.
pub fn by_oid(oid: u32) -> Option<(&'static PgType, bool)> {
    TYPES.iter().find(|known| [known.oid, known.array_oid].contains(&oid)).map(|known| (known, known.array_oid == oid))
}

/// What PostgreSQL has no equal of is sent as text.
pub fn sent_as(data_type: &DataType) -> ColumnType {
    match column_type(data_type) {
        Some(ColumnType::List(item)) if matches!(*item, ColumnType::List(_)) => ColumnType::Text,
        kind => kind.unwrap_or(ColumnType::Text),
    }
}

/// A column's type as the protocol and the catalog give it.
pub struct Described {
    pub oid: u32,
    pub size: i16,
    pub modifier: i32,
}

pub fn described(kind: &ColumnType) -> Described {
    let is_alike = |known: &&PgType| std::mem::discriminant(&known.kind) == std::mem::discriminant(kind);
    let (oid, size) = TYPES.iter().find(is_alike).map_or((0, -1), |known| (known.oid, known.size));
    match kind {
        ColumnType::List(item) => {
            let item = described(item);
            Described { oid: by_oid(item.oid).map_or(0, |(known, _)| known.array_oid), size: -1, ..item }
        }
        ColumnType::Decimal { precision, scale } => {
            Described { oid, size, modifier: (i32::from(*precision) << 16 | i32::from(*scale)) + 4 }
        }
        _ => Described { oid, size, modifier: -1 },
    }
}

/// The name that `format_type` gives.
pub fn long_name(oid: u32, modifier: i32) -> Option<String> {
    let (known, is_array) = by_oid(oid)?;
    let digits = if known.kind == NUMERIC && modifier >= 4 {
        format!("({},{})", (modifier - 4) >> 16, (modifier - 4) & 0xffff)
    } else {
        String::new()
    };
    Some(format!("{}{digits}{}", known.long_name, if is_array { "[]" } else { "" }))
}

//! What a source has to offer, for writing a first model.

/// A table of a database, or a file or folder.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Offered {
    /// As a model's `from` names it.
    pub from: String,
    pub sheet: Option<String>,

    pub references: Vec<Reference>,
}

/// A foreign key.
#[derive(Debug, Clone, PartialEq)]
pub struct Reference {
    pub columns: Vec<String>,
    /// The other table's `from`.
    pub table: String,
    /// Empty for its primary key.
    pub to: Vec<String>,
}

impl Offered {
    /// `tables` has rows of a name. `references` has, for each column of a foreign key in order, the key's
    /// name, its table and column, and the table and column that it refers to.
    pub(crate) fn from_rows(tables: &[Vec<String>], references: &[Vec<String>]) -> Vec<Self> {
        let references: Vec<&Vec<String>> = references.iter().filter(|row| row.len() == 5).collect();
        let table = |row: &Vec<String>| {
            let keys = references.chunk_by(|a, b| a[..2] == b[..2]).filter(|key| Some(&key[0][1]) == row.first());
            let reference = |key: &[&Vec<String>]| {
                let names = |at: usize| key.iter().map(|row| row[at].clone()).filter(|name| !name.is_empty()).collect();
                Reference { columns: names(2), table: key[0][3].clone(), to: names(4) }
            };
            Some(Self { from: row.first()?.clone(), sheet: None, references: keys.map(reference).collect() })
        };
        tables.iter().filter_map(table).collect()
    }
}

//! The statements of a script.

use sqlparser::ast::{self, CopyOption, CopySource, CopyTarget, CreateFunctionBody, Expr, Statement};
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::Token;

use crate::syntax::{self, Names, folded};

const ALLOWED: &str = "a script may hold CREATE VIEW name AS query, CREATE FUNCTION name(parameters) RETURN expression, and COPY (query) TO 'file'";

#[derive(Debug, Clone)]
pub enum Command {
    View { name: String, sql: String },
    Function(Box<Function>),
    Export(Export),
}

/// An expression that takes the place of each call.
#[derive(Debug, Clone)]
pub struct Function {
    pub name: String,
    /// Each with its name, which is `$1` and so on if it has none.
    pub parameters: Vec<(String, ast::DataType)>,
    pub returns: Option<ast::DataType>,
    pub body: Expr,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Export {
    pub sql: String,
    pub path: String,
    pub format: FileFormat,
}

/// The formats that results are written in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FileFormat {
    /// With a header line. NULL is nothing, and empty text is `""`.
    Csv,
    /// One array of row objects.
    Json,
    /// Compressed with Zstandard.
    Parquet,
    /// The Arrow IPC file format.
    Arrow,
    /// The Arrow IPC stream format.
    ArrowStream,
}

impl FileFormat {
    /// The format that a name, or a path's extension, stands for.
    pub fn of(path: &str) -> Result<Self, String> {
        match path.rsplit('.').next().unwrap_or_default().to_lowercase().as_str() {
            "csv" => Ok(Self::Csv),
            "json" => Ok(Self::Json),
            "parquet" | "pq" => Ok(Self::Parquet),
            "arrow" | "feather" | "ipc" => Ok(Self::Arrow),
            "arrows" => Ok(Self::ArrowStream),
            _ => Err(format!("`{path}` names no format; use .csv, .json, .parquet or .arrow")),
        }
    }
}

fn only_name(name: &ast::ObjectName) -> Result<String, String> {
    match &name.0[..] {
        [part] => part.as_ident().map(|name| name.value.clone()),
        _ => None,
    }
    .ok_or_else(|| format!("`{name}` must be a name without a schema"))
}

fn function(created: ast::CreateFunction) -> Result<Function, String> {
    let name = only_name(&created.name)?.to_ascii_lowercase();
    let body = match created.function_body {
        Some(CreateFunctionBody::Return(body)) => body,
        _ => return Err(format!("write function `{name}` as CREATE FUNCTION {name}(a integer) RETURN a + 1")),
    };
    let parameters = created.args.into_iter().flatten().enumerate().map(|(at, parameter)| {
        let name = parameter.name.as_ref().map_or_else(|| format!("${}", at + 1), folded);
        parameter.default_expr.map_or(Ok((name, parameter.data_type)), |_| Err("a parameter can have no default"))
    });
    let (parameters, used) = (parameters.collect::<Result<Vec<_>, _>>()?, Names::of(&body));
    if used.has_query {
        return Err(format!("function `{name}` may not hold a query; use a view or a lookup"));
    }
    if let Some(stray) = used.columns.iter().find(|column| parameters.iter().all(|(name, _)| name != *column)) {
        return Err(format!("function `{name}` has no parameter `{stray}`"));
    }
    let returns = match created.return_type {
        Some(ast::FunctionReturnType::DataType(kind)) => Some(kind),
        Some(_) => return Err(format!("function `{name}` must return one value")),
        None => None,
    };
    Ok(Function { name, parameters, returns, body })
}

fn export(query: &str, source: CopySource, path: String, options: &[CopyOption]) -> Result<Export, String> {
    let sql = match source {
        CopySource::Query(_) => query.to_owned(),
        CopySource::Table { table_name, columns } if columns.is_empty() => format!("SELECT * FROM {table_name}"),
        CopySource::Table { table_name, columns } => {
            format!("SELECT {} FROM {table_name}", Vec::from_iter(columns.iter().map(ToString::to_string)).join(", "))
        }
    };
    let mut named = path.as_str();
    for option in options {
        match option {
            CopyOption::Format(format) => named = &format.value,
            CopyOption::Header(true) => {}
            other => return Err(format!("COPY takes FORMAT and HEADER, and not {other}")),
        }
    }
    if path.contains("://") {
        return Err("COPY writes to a local file".to_owned());
    }
    Ok(Export { sql, format: FileFormat::of(named)?, path })
}

fn command(text: &str) -> Result<Command, String> {
    let tokens = syntax::tokens(text)?;
    // A query is kept as it was written, since a printed tree does not always read back the same.
    let places = |wanted: fn(&Token) -> bool| {
        syntax::placed(text, &tokens).filter(move |(token, _)| wanted(token)).map(|(_, place)| place)
    };
    let after_as = places(|token| matches!(token, Token::Word(word) if word.keyword == Keyword::AS))
        .next()
        .map_or(0, |place| place.end);
    let to = places(|token| matches!(token, Token::Word(word) if word.keyword == Keyword::TO))
        .last()
        .map_or(0, |place| place.start);
    let bracket = places(|token| *token == Token::LParen).next().map_or(0, |place| place.start);
    match syntax::parser(tokens.clone()).parse_statements().map_err(syntax::described)?.pop() {
        Some(Statement::CreateView(view)) if view.columns.is_empty() && !view.materialized => {
            Ok(Command::View { name: only_name(&view.name)?, sql: text[after_as..].trim().to_owned() })
        }
        Some(Statement::CreateFunction(created)) => function(created).map(Box::new).map(Command::Function),
        Some(Statement::Copy {
            source,
            to: true,
            target: CopyTarget::File { filename },
            options,
            legacy_options,
            ..
        }) if legacy_options.is_empty() => {
            export(text.get(bracket..to).unwrap_or_default(), source, filename, &options).map(Command::Export)
        }
        _ => Err(ALLOWED.to_owned()),
    }
}

pub fn parse(sql: &str) -> Result<Vec<Command>, String> {
    syntax::statements(sql).iter().map(|text| command(text)).collect()
}

//! The extended protocol: prepared statements, and portals that bind their parameters.

use std::sync::{Arc, OnceLock};

use pgwire::messages::PgWireFrontendMessage as Frontend;
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{
    Bind, BindComplete, CloseComplete, Parse, ParseComplete, PortalSuspended, TARGET_TYPE_BYTE_STATEMENT,
};
use pgwire::messages::response::CommandComplete;
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::Token;
use tidemill::Parameter;
use tidemill_model::{ColumnType, parameter, syntax};

use super::command::Command;
use super::connection::{Connection, no_cursor};
use super::failure::{Failure, LIMIT, Outcome, PROTOCOL, SYNTAX};
use super::portal::{Cursor, Formats, Heading};
use super::{catalog, parameters, types};
use crate::limits::REQUEST_BYTES_MAX;

const STATEMENTS_MAX: usize = 10_000;
const STATEMENT_BYTES_MAX: usize = 4 * REQUEST_BYTES_MAX;

pub struct Statement {
    sql: String,
    command: Command,
    /// The types of the parameters; 0 where nothing says.
    oids: Vec<u32>,
    /// What the client was told of the result, and may go on believing.
    told: OnceLock<Heading>,
}

pub struct Portal {
    command: Command,
    statement: Option<Arc<Statement>>,
    pub formats: Formats,
    /// Once its query has started.
    pub cursor: Option<Cursor>,
    /// It outlasts its transaction.
    pub is_held: bool,
}

impl Portal {
    pub fn declared(cursor: Cursor, is_binary: bool, is_held: bool) -> Self {
        Self {
            command: Command::Query(String::new()),
            statement: None,
            formats: Formats(vec![is_binary.into()]),
            cursor: Some(cursor),
            is_held,
        }
    }
}

/// For each parameter, whether the words around it make it an array: `ANY($1)` or `$1::integer[]`.
fn array_places(sql: &str) -> Outcome<Vec<bool>> {
    let tokens = syntax::tokens(sql).map_err(tidemill::Error::model)?;
    let (tokens, mut places) = (
        Vec::from_iter(tokens.iter().map(|token| &token.token).filter(|token| !matches!(token, Token::Whitespace(_)))),
        Vec::new(),
    );
    for (at, number) in tokens.iter().enumerate().filter_map(|(at, token)| Some((at, parameter::position(token)?))) {
        places.resize(places.len().max(number + 1), false);
        places[number] |= matches!(tokens[at + 1..], [Token::DoubleColon, Token::Word(_), Token::LBracket, ..])
            || matches!(tokens[..at], [.., Token::Word(word), Token::LParen] if [Keyword::ANY, Keyword::ALL].contains(&word.keyword));
    }
    Ok(places)
}

impl Connection {
    fn statement(&self, name: Option<String>) -> Outcome<Arc<Statement>> {
        let name = name.unwrap_or_default();
        self.statements
            .get(&name)
            .cloned()
            .ok_or_else(|| Failure::new("26000", format!("prepared statement \"{name}\" does not exist")))
    }

    async fn parse(&mut self, Parse { name, query, type_oids: mut oids, .. }: Parse) -> Outcome {
        let (name, mut statements) = (name.unwrap_or_default(), syntax::statements(&query));
        let sql = statements.pop().unwrap_or_default();
        if !statements.is_empty() {
            return Err(Failure::new(SYNTAX, "cannot insert multiple commands into a prepared statement"));
        }
        if !name.is_empty() && self.statements.contains_key(&name) {
            return Err(Failure::new("42P05", format!("prepared statement \"{name}\" already exists")));
        }
        let held = || {
            self.statements
                .iter()
                .map(|(name, statement)| name.len() + statement.sql.len() + 4 * statement.oids.len())
                .sum::<usize>()
        };
        if !name.is_empty() && (self.statements.len() >= STATEMENTS_MAX || held() > STATEMENT_BYTES_MAX) {
            return Err(Failure::new(
                LIMIT,
                format!(
                    "a connection may prepare {STATEMENTS_MAX} statements, of {} MB in all",
                    STATEMENT_BYTES_MAX >> 20
                ),
            ));
        }
        let (command, arrays) = (self.command(&sql)?, if sql.contains('$') { array_places(&sql)? } else { Vec::new() });
        self.check_unfailed(&command)?;
        oids.resize(oids.len().max(arrays.len()), 0);
        let query = if let Command::Declare { query, .. } = &command { query } else { &command };
        let called_for = match query {
            // A statement that cannot be planned without its values gets its error, if any, when it has them.
            Command::Query(sql) if oids.contains(&0) => {
                let asked = self.asked()?;
                self.door.service.parameter_types(&asked, sql).await.unwrap_or_default()
            }
            Command::Catalog(sql) => catalog::parameter_types(sql),
            _ => Default::default(),
        };
        for (at, oid) in oids.iter_mut().enumerate().filter(|(_, oid)| **oid == 0) {
            let kind = called_for.get(&format!("${}", at + 1)).and_then(Option::as_ref).map(types::sent_as);
            let kind = match kind {
                Some(ColumnType::Decimal { precision: 20, scale: 0 }) => Some(ColumnType::BigInt),
                Some(ColumnType::List(_)) => kind,
                _ if arrays.get(at) == Some(&true) => Some(ColumnType::List(Box::new(ColumnType::Text))),
                kind => kind,
            };
            *oid = kind.map_or(0, |kind| types::described(&kind).oid);
        }
        self.statements.insert(name, Arc::new(Statement { sql, command, oids, told: OnceLock::new() }));
        self.output.send(ParseComplete::new())
    }

    fn bound(&self, statement: &Statement, values: &[Parameter]) -> Outcome<Command> {
        // A setting is written into the query, and may have changed since.
        if values.is_empty() && !statement.sql.to_ascii_lowercase().contains("current_setting") {
            Ok(statement.command.clone())
        } else {
            self.command(&tidemill::bind(&statement.sql, values)?)
        }
    }

    fn bind(&mut self, bind: Bind) -> Outcome {
        let (statement, formats) = (self.statement(bind.statement_name)?, Formats(bind.parameter_format_codes));
        if bind.parameters.len() != statement.oids.len() {
            return Err(Failure::new(
                PROTOCOL,
                format!("the statement has {} parameters, and got {}", statement.oids.len(), bind.parameters.len()),
            ));
        }
        let values = bind
            .parameters
            .iter()
            .enumerate()
            .map(|(at, value)| parameters::decode(at, statement.oids[at], formats.is_binary(at), value.as_deref()));
        let command = self.bound(&statement, &values.collect::<Outcome<Vec<_>>>()?)?;
        self.check_unfailed(&command)?;
        let portal = Portal {
            command,
            statement: Some(statement),
            formats: Formats(bind.result_column_format_codes),
            cursor: None,
            is_held: false,
        };
        self.add_portal(bind.portal_name.unwrap_or_default(), portal)?;
        self.output.send(BindComplete::new())
    }

    /// The columns of a FETCH are those of its cursor.
    fn fetched(&self, command: &Command) -> Option<Heading> {
        let Command::Fetch(name, _) = command else { return None };
        Some(self.portals.get(name)?.cursor.as_ref()?.heading.clone())
    }

    fn tell(&mut self, heading: Option<&Heading>, formats: &Formats) -> Outcome {
        match heading {
            Some(heading) => self.output.send(heading.description(formats)),
            None => self.output.send(NoData::new()),
        }
    }

    async fn describe_statement(&mut self, statement: &Statement) -> Outcome {
        let nulls = statement.oids.iter().enumerate().map(|(at, oid)| parameters::decode(at, *oid, false, None));
        let heading = match self.bound(statement, &nulls.collect::<Outcome<Vec<_>>>()?)? {
            Command::Query(sql) => {
                let asked = self.asked()?;
                Some(Heading::of(&*self.door.service.describe(&asked, &sql).await?))
            }
            command => self.open(&command).await?.map(|cursor| cursor.heading),
        };
        let text = types::described(&ColumnType::Text).oid;
        self.output.send(ParameterDescription::new(
            statement.oids.iter().map(|oid| if *oid == 0 { text } else { *oid }).collect(),
        ))?;
        let heading = heading
            .map(|heading| statement.told.get_or_init(|| heading).clone())
            .or_else(|| self.fetched(&statement.command));
        self.tell(heading.as_ref(), &Formats::default())
    }

    /// Starts a portal's query, unless it has been. Returns its command.
    async fn start(&mut self, name: &str) -> Outcome<Command> {
        let portal = self.portals.get(name).ok_or_else(|| no_cursor(name))?;
        let (command, statement, is_started) =
            (portal.command.clone(), portal.statement.clone(), portal.cursor.is_some());
        self.check_unfailed(&command)?;
        if !is_started && let Some(mut cursor) = self.open(&command).await? {
            statement.iter().filter_map(|statement| statement.told.get()).try_for_each(|told| cursor.conform(told))?;
            self.portals.get_mut(name).ok_or_else(|| no_cursor(name))?.cursor = Some(cursor);
        }
        Ok(command)
    }

    async fn describe_portal(&mut self, name: &str) -> Outcome {
        let command = self.start(name).await?;
        let portal = self.portals.get(name).ok_or_else(|| no_cursor(name))?;
        let (own, formats) = (portal.cursor.as_ref().map(|cursor| cursor.heading.clone()), portal.formats.clone());
        if let Some((statement, heading)) = portal.statement.as_ref().zip(own.as_ref()) {
            statement.told.get_or_init(|| heading.clone());
        }
        self.tell(own.or_else(|| self.fetched(&command)).as_ref(), &formats)
    }

    async fn execute(&mut self, name: &str, rows_max: i32) -> Outcome {
        let command = self.start(name).await?;
        let portal = self.portals.get_mut(name).ok_or_else(|| no_cursor(name))?;
        let Some(cursor) = &mut portal.cursor else {
            let formats = portal.formats.clone();
            return self.complete(&command, Some(&formats)).await;
        };
        let limit = usize::try_from(rows_max).ok().filter(|rows| *rows > 0).unwrap_or(usize::MAX);
        match cursor.send(&mut self.output, &portal.formats, limit).await? {
            (rows, true) => self.output.send(CommandComplete::new(command.tag(rows))),
            (_, false) => self.output.send(PortalSuspended::new()),
        }
    }

    pub async fn extended(&mut self, message: Frontend) -> Outcome {
        match message {
            Frontend::Parse(parse) => self.parse(parse).await,
            Frontend::Bind(bind) => self.bind(bind),
            Frontend::Describe(what) if what.target_type == TARGET_TYPE_BYTE_STATEMENT => {
                self.describe_statement(&*self.statement(what.name)?).await
            }
            Frontend::Describe(what) => self.describe_portal(&what.name.unwrap_or_default()).await,
            Frontend::Execute(what) => self.execute(&what.name.unwrap_or_default(), what.max_rows).await,
            Frontend::Close(what) => {
                let name = what.name.unwrap_or_default();
                if what.target_type == TARGET_TYPE_BYTE_STATEMENT {
                    drop(self.statements.remove(&name))
                } else {
                    drop(self.portals.remove(&name))
                }
                self.output.send(CloseComplete::new())
            }
            _ => Err(Failure::new(PROTOCOL, "this message is out of place")),
        }
    }
}

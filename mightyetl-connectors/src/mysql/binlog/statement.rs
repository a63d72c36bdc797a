//! Recognises the statements that the binlog holds as text, and the tables that they name.
//!
//! The server has run each of them, so its syntax is right and only its outline needs reading.

use mightyetl_core::{Error, Result, TableName};
use serde::{Deserialize, Serialize};

use super::Xid;
use super::lexer::{Dialect, Lexer, Token};

/// Names are in the case in which they were typed.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Statement {
    Begin,
    Commit,
    Rollback,
    /// With its name in lower case.
    Savepoint(String),
    RollbackTo(String),
    XaStart(Xid),
    XaEnd,
    XaCommit(Xid),
    XaRollback(Xid),
    Truncate(TableName),
    Create {
        table: TableName,
        /// Whether any earlier table of that name is gone. Only `IF NOT EXISTS` leaves one alone.
        replaces: bool,
        /// Whether it fills the table without row events.
        selects: bool,
    },
    /// Also the creation or removal of an index.
    Alter {
        table: TableName,
        renamed: Option<TableName>,
        /// The clause that may add, change or remove rows without row events.
        moves_rows: Option<&'static str>,
        /// The table that it moves rows from or to.
        other: Option<TableName>,
        edits: Vec<Edit>,
    },
    Rename(Vec<(TableName, TableName)>),
    Drop(Vec<TableName>),
    DropDatabase(String),
    /// A change of rows, with every name that may be a table that it writes to. `None` where it may be any table.
    Write(Option<Vec<TableName>>),
    /// It changes no table.
    Other,
}

/// A column that an ALTER names, before and after. One that it adds has no name before, and one that it drops none after.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Edit {
    pub(crate) from: Option<String>,
    pub(crate) to: Option<String>,
}

impl Statement {
    pub(super) fn recognise(sql: &str, database: &str, dialect: Dialect) -> Result<Self> {
        Parser { lexer: Lexer::new(sql, dialect), database }.statement().ok_or_else(|| {
            Error::fatal("the binlog has a statement that may change tables, and it cannot be told which")
                .with_remedy(super::COPY_AGAIN)
        })
    }
}

#[derive(Clone)]
struct Parser<'a> {
    lexer: Lexer<'a>,
    database: &'a str,
}

impl Parser<'_> {
    fn statement(&mut self) -> Option<Statement> {
        if self.eat("SET STATEMENT") {
            self.seek("FOR")?;
        }
        // MariaDB runs the statement that it analyses.
        if self.eat("ANALYZE") && self.eat("FORMAT") && self.sign('=') {
            self.skip()?;
        }
        let Some(Token::Word(verb)) = self.lexer.next() else { return Some(Statement::Other) };
        Some(match &*verb.to_ascii_uppercase() {
            "BEGIN" => Statement::Begin,
            "COMMIT" => Statement::Commit,
            "SAVEPOINT" => Statement::Savepoint(self.name()?.to_lowercase()),
            "ROLLBACK" if self.eat("TO") || self.eat("WORK TO") => {
                self.eat("SAVEPOINT");
                Statement::RollbackTo(self.name()?.to_lowercase())
            }
            "ROLLBACK" => Statement::Rollback,
            "XA" if self.eat("START") => Statement::XaStart(self.xid()?),
            "XA" if self.eat("COMMIT") => Statement::XaCommit(self.xid()?),
            "XA" if self.eat("ROLLBACK") => Statement::XaRollback(self.xid()?),
            "XA" => self.eat("END").then_some(Statement::XaEnd)?,
            "TRUNCATE" => {
                self.eat("TABLE");
                Statement::Truncate(self.table()?)
            }
            "CREATE" => self.create()?,
            "ALTER" => self.alter()?,
            "DROP" => self.drop()?,
            "RENAME" if self.eat("TABLE") || self.eat("TABLES") => {
                self.eat("IF EXISTS");
                Statement::Rename(self.list(|parser| {
                    let from = parser.table()?;
                    parser.seek("TO")?;
                    Some((from, parser.table()?))
                })?)
            }
            "INSERT" | "REPLACE" => {
                while ["LOW_PRIORITY", "DELAYED", "HIGH_PRIORITY", "IGNORE", "INTO"].iter().any(|word| self.eat(word)) {
                }
                Statement::Write(self.table().map(|table| vec![table]))
            }
            "LOAD" => Statement::Write(self.seek("INTO TABLE").and_then(|()| Some(vec![self.table()?]))),
            "UPDATE" => Statement::Write(Some(self.names_before("SET"))),
            "DELETE" | "WITH" => Statement::Write(Some(self.names_before("WHERE"))),
            // This is how a call of a function that writes is logged.
            "SELECT" | "DO" | "CALL" => Statement::Write(None),
            _ => Statement::Other,
        })
    }

    fn create(&mut self) -> Option<Statement> {
        let replaces = self.eat("OR REPLACE");
        if self.eat("TABLE") {
            let replaces = !self.eat("IF NOT EXISTS");
            let table = self.table()?;
            let selects = self.mentions("SELECT") || self.seek("TABLE").is_some();
            return Some(Statement::Create { table, replaces, selects });
        }
        if replaces && (self.eat("DATABASE") || self.eat("SCHEMA")) {
            return self.name().map(Statement::DropDatabase);
        }
        while ["UNIQUE", "FULLTEXT", "SPATIAL", "VECTOR"].iter().any(|word| self.eat(word)) {}
        self.index()
    }

    fn drop(&mut self) -> Option<Statement> {
        if self.eat("TABLE") || self.eat("TABLES") {
            self.eat("IF EXISTS");
            return self.list(Self::table).map(Statement::Drop);
        }
        if self.eat("DATABASE") || self.eat("SCHEMA") {
            self.eat("IF EXISTS");
            return self.name().map(Statement::DropDatabase);
        }
        self.index()
    }

    fn index(&mut self) -> Option<Statement> {
        if !self.eat("INDEX") {
            return Some(Statement::Other);
        }
        self.seek("ON")?;
        Some(Statement::Alter { table: self.table()?, renamed: None, moves_rows: None, other: None, edits: Vec::new() })
    }

    fn alter(&mut self) -> Option<Statement> {
        const MOVING: [&str; 13] = [
            "DROP PARTITION",
            "TRUNCATE PARTITION",
            "EXCHANGE PARTITION",
            "CONVERT PARTITION",
            "DISCARD PARTITION",
            "IMPORT PARTITION",
            "DISCARD TABLESPACE",
            "IMPORT TABLESPACE",
            "ADD SYSTEM VERSIONING",
            "DROP SYSTEM VERSIONING",
            "CONVERT TO CHARACTER SET",
            "CONVERT TO CHAR SET",
            "CONVERT TO CHARSET",
        ];
        let [_, ignores, _] = ["ONLINE", "IGNORE", "ONLINE"].map(|word| self.eat(word));
        if !self.eat("TABLE") {
            return Some(Statement::Other);
        }
        self.eat("IF EXISTS");
        let table = self.table()?;
        _ = self.eat("NOWAIT") || (self.eat("WAIT") && self.skip().is_some());
        // With IGNORE it deletes the rows that a new key refuses, and cuts values to fit.
        let (mut renamed, mut moves_rows, mut other) = (None, ignores.then_some("ALTER IGNORE"), None);
        let (mut edits, mut starts_clause) = (Vec::new(), true);
        loop {
            let starts_clause =
                std::mem::replace(&mut starts_clause, self.lexer.clone().next() == Some(Token::Sign(',')));
            if let Some(clause) = MOVING.into_iter().find(|clause| self.eat(clause)) {
                moves_rows = Some(clause);
            } else if self.eat("REORGANIZE PARTITION") {
                // A row whose value is no longer listed is deleted. Ranges cannot shrink.
                moves_rows = moves_rows.or(self.mentions("IN").then_some("REORGANIZE PARTITION"));
            } else if self.eat("CONVERT TABLE") {
                (moves_rows, other) = (Some("CONVERT TABLE"), Some(self.table()?));
            } else if self.eat("WITH TABLE") || self.eat("TO TABLE") {
                other = Some(self.table()?);
            } else if self.eat("RENAME COLUMN") {
                self.eat("IF EXISTS");
                edits.push(Edit { from: Some(self.name()?), to: Some(self.seek("TO").and_then(|()| self.name())?) });
            } else if self.eat("RENAME INDEX") || self.eat("RENAME KEY") {
            } else if self.eat("RENAME") {
                _ = self.eat("TO") || self.eat("AS") || self.sign('=');
                renamed = Some(self.table()?);
            } else if self.eat("ENGINE") {
                self.sign('=');
                let engine = self.clone().name();
                if engine.is_some_and(|engine| engine.eq_ignore_ascii_case("BLACKHOLE")) {
                    moves_rows = Some("ENGINE=BLACKHOLE");
                }
            } else if starts_clause
                && let Some(verb) = ["ADD", "DROP", "CHANGE", "MODIFY", "ALTER"].into_iter().find(|verb| self.eat(verb))
            {
                self.edit(verb, &mut edits)?;
            } else if self.skip().is_none() {
                return Some(Statement::Alter { table, renamed, moves_rows, other, edits });
            }
        }
    }

    /// Reads the names of the columns that a clause with this verb is about.
    fn edit(&mut self, verb: &str, edits: &mut Vec<Edit>) -> Option<()> {
        if !self.eat("COLUMN") && self.is_no_column() {
            return Some(());
        }
        _ = self.eat("IF EXISTS") || self.eat("IF NOT EXISTS");
        if self.sign('(') {
            loop {
                if !self.is_no_column() {
                    edits.push(Edit { from: None, to: Some(self.column()?) });
                }
                while !self.sign(',') {
                    if self.sign(')') {
                        return Some(());
                    }
                    self.skip()?;
                }
            }
        }
        let name = Some(self.column()?);
        edits.push(match verb {
            "ADD" => Edit { from: None, to: name },
            "DROP" => Edit { from: name, to: None },
            "CHANGE" => Edit { from: name, to: Some(self.column()?) },
            _ => Edit { from: name.clone(), to: name },
        });
        Some(())
    }

    fn is_no_column(&self) -> bool {
        const OTHERS: &str = "INDEX,KEY,PRIMARY,UNIQUE,FULLTEXT,SPATIAL,FOREIGN,CONSTRAINT,CHECK,PARTITION,PERIOD FOR,\
            PERIOD IF,VECTOR INDEX,VECTOR KEY";
        OTHERS.split(',').any(|words| self.clone().eat(words))
    }

    /// A column's name, without its table's.
    fn column(&mut self) -> Option<String> {
        let name = self.name()?;
        if self.sign('.') { self.column() } else { Some(name) }
    }

    /// Takes these keywords, if they are next.
    fn eat(&mut self, words: &str) -> bool {
        let mut ahead = self.lexer.clone();
        let found = words.split(' ').all(|word| ahead.next().is_some_and(|token| is(&token, word)));
        if found {
            self.lexer = ahead;
        }
        found
    }

    fn sign(&mut self, sign: char) -> bool {
        let found = self.lexer.clone().next() == Some(Token::Sign(sign));
        if found {
            self.lexer.next();
        }
        found
    }

    /// Passes over a token, or over all that is in parentheses.
    fn skip(&mut self) -> Option<()> {
        let mut depth = 0;
        loop {
            match self.lexer.next()? {
                Token::Sign('(') => depth += 1,
                Token::Sign(')') => depth -= 1,
                _ => {}
            }
            if depth <= 0 {
                return Some(());
            }
        }
    }

    /// Goes on to behind these keywords, outside parentheses.
    fn seek(&mut self, words: &str) -> Option<()> {
        while !self.eat(words) {
            self.skip()?;
        }
        Some(())
    }

    fn mentions(&self, word: &str) -> bool {
        self.lexer.clone().any(|token| is(&token, word))
    }

    fn name(&mut self) -> Option<String> {
        match self.lexer.next()? {
            Token::Word(name) => Some(name.into()),
            Token::Name(name) => Some(name.into()),
            _ => None,
        }
    }

    fn table(&mut self) -> Option<TableName> {
        self.sign('.');
        let first = self.name()?;
        Some(if self.sign('.') { TableName::new(first, self.name()?) } else { TableName::new(self.database, first) })
    }

    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.sign(',') {
            items.push(item(self)?);
        }
        Some(items)
    }

    /// Every name in front of a keyword outside parentheses, as a table's. Aliases and keywords are among them.
    fn names_before(&mut self, word: &str) -> Vec<TableName> {
        let (mut names, mut depth) = (std::collections::BTreeSet::new(), 0);
        loop {
            match self.lexer.clone().next() {
                None => break,
                Some(token) if depth == 0 && is(&token, word) => break,
                Some(Token::Word(_) | Token::Name(_)) => {
                    let first = self.name().unwrap_or_default();
                    let second = if self.sign('.') { self.name() } else { None };
                    names.insert(match second {
                        Some(name) => TableName::new(first, name),
                        None => TableName::new(self.database, first),
                    });
                }
                Some(token) => {
                    depth += i32::from(token == Token::Sign('(')) - i32::from(token == Token::Sign(')'));
                    self.lexer.next();
                }
            }
        }
        names.into_iter().collect()
    }

    /// The servers write each in the same form, whatever the client sent.
    fn xid(&mut self) -> Option<Xid> {
        Some(Xid(self.lexer.rest.split_whitespace().next()?.to_ascii_lowercase().replace('x', "X")))
    }
}

fn is(token: &Token<'_>, keyword: &str) -> bool {
    matches!(token, Token::Word(word) if word.eq_ignore_ascii_case(keyword))
}

#[cfg(test)]
mod tests {
    use super::Statement::*;
    use super::*;

    fn read(sql: &str) -> Statement {
        Statement::recognise(sql, "d", Dialect::new(0, true)).unwrap()
    }

    fn t(name: &str) -> TableName {
        name.split_once('/').map_or(TableName::new("d", name), |(database, name)| TableName::new(database, name))
    }

    fn alter(renamed: Option<&str>, moves_rows: Option<&'static str>, other: Option<&str>) -> Statement {
        Alter { table: t("t"), renamed: renamed.map(t), moves_rows, other: other.map(t), edits: Vec::new() }
    }

    #[test]
    fn a_truncate_is_found_behind_comments_and_quotes() {
        for (sql, name) in [
            ("truncate t", "t"),
            ("/* TRUNCATE x */ -- y\n# z\nTRUNCATE/**/TABLE`a``b.c`", "a`b.c"),
            ("/*!40000 TRUNCATE TABLE e . `t` */", "e/t"),
            ("/*M!100100 TRUNCATE*/ /* 99999 x */ 1é$ WAIT 3", "1é$"),
            ("SET STATEMENT a='FOR', b=(1) FOR TRUNCATE .t", "t"),
        ] {
            assert_eq!(read(sql), Truncate(t(name)), "{sql}");
        }
        let ansi = Statement::recognise(r#"/*M! DROP */ TRUNCATE "e"."a""b\""#, "d", Dialect::new(4, false));
        assert_eq!(ansi.unwrap(), Truncate(t("e/a\"b\\")));
        assert!(Statement::recognise("TRUNCATE", "d", Dialect::default()).is_err());
    }

    #[test]
    fn definitions_name_their_tables() {
        let create = |replaces, selects| Create { table: t("t"), replaces, selects };
        for (sql, expected) in [
            ("CREATE TABLE IF NOT EXISTS t (a int COMMENT 'select') START TRANSACTION", create(false, false)),
            ("CREATE OR REPLACE TABLE t (SELECT 1)", create(true, true)),
            ("CREATE TABLE t (a int)", create(true, false)),
            ("ALTER TABLE t REORGANIZE PARTITION p INTO (PARTITION q VALUES LESS THAN (9))", alter(None, None, None)),
            ("ANALYZE TABLE t", Other),
            ("CREATE OR REPLACE DATABASE e", DropDatabase("e".into())),
            ("DROP SCHEMA IF EXISTS `e`", DropDatabase("e".into())),
            ("DROP TABLE IF EXISTS `a`,`e`.`b` /* generated by server */", Drop(vec![t("a"), t("e/b")])),
            ("RENAME TABLE t WAIT 1 TO old, e.new TO t", Rename(vec![(t("t"), t("old")), (t("e/new"), t("t"))])),
            ("CREATE UNIQUE INDEX i USING BTREE ON t (a)", alter(None, None, None)),
            ("DROP INDEX `on` ON t", alter(None, None, None)),
            (r"ALTER TABLE t RENAME KEY a TO b, COMMENT 'x\' DROP PARTITION'", alter(None, None, None)),
            ("ALTER TABLE t ADD KEY (a), RENAME e.u", alter(Some("e/u"), None, None)),
            ("ALTER TABLE t /*!50100 truncate partition p */", alter(None, Some("TRUNCATE PARTITION"), None)),
            ("ALTER TABLE t EXCHANGE PARTITION p WITH TABLE u", alter(None, Some("EXCHANGE PARTITION"), Some("u"))),
            ("ALTER TABLE t CONVERT PARTITION p TO TABLE u", alter(None, Some("CONVERT PARTITION"), Some("u"))),
            ("ALTER TABLE t CONVERT TO CHARSET latin1", alter(None, Some("CONVERT TO CHARSET"), None)),
            ("ALTER IGNORE TABLE t ADD UNIQUE (a)", alter(None, Some("ALTER IGNORE"), None)),
            ("DROP /*!40005 TEMPORARY */ TABLE IF EXISTS t", Other),
            ("CREATE DEFINER=`a`@`b` TRIGGER x BEFORE INSERT ON t FOR EACH ROW DELETE FROM u", Other),
            ("RENAME USER a TO b", Other),
        ] {
            assert_eq!(read(sql), expected, "{sql}");
        }
        let plain = Statement::recognise(r"ALTER TABLE t COMMENT '\', RENAME u", "d", Dialect::new(1 << 20, false));
        assert_eq!(plain.unwrap(), alter(Some("u"), None, None));
    }

    #[test]
    fn an_alter_lists_its_columns_in_order() {
        let sql = "ALTER TABLE t WAIT 1 DROP c, ADD COLUMN IF NOT EXISTS c enum('a,b') AFTER x, ADD INDEX (a, b),
            CHANGE t.a `b` decimal(3, 1), RENAME COLUMN b TO a, ADD (d int, KEY (d), `key` decimal(3, 1)),
            ALTER e DROP DEFAULT, DROP PRIMARY KEY, ENGINE = InnoDB, MODIFY period int";
        let Alter { edits, moves_rows: None, renamed: None, .. } = read(sql) else { panic!("{:?}", read(sql)) };
        let edits = edits.into_iter().map(|edit| [edit.from, edit.to].map(Option::unwrap_or_default).join(">"));
        assert_eq!(edits.collect::<Vec<_>>(), ["c>", ">c", "a>b", "b>a", ">d", ">key", "e>e", "period>period"]);
    }

    #[test]
    fn a_write_names_all_that_it_may_change_and_not_what_it_reads() {
        for (sql, written) in [
            ("INSERT IGNORE t (u) SELECT * FROM u", &["t"][..]),
            ("LOAD DATA INFILE 'INTO TABLE u' REPLACE INTO TABLE `t`", &["t"]),
            (
                "UPDATE (SELECT CAST(1 AS CHAR CHARACTER SET ascii)) s, t JOIN e.v SET a = (SELECT 1 FROM u)",
                &["t", "e/v"],
            ),
            ("DELETE t.*, v FROM t, e.v WHERE a IN (SELECT a FROM u)", &["t", "e/v"]),
            ("ANALYZE FORMAT = JSON DELETE FROM t", &["t"]),
            ("WITH s AS (SELECT 1 WHERE 1) DELETE FROM t", &["t"]),
        ] {
            let Write(Some(names)) = read(sql) else { panic!("{sql}") };
            assert!(written.iter().all(|name| names.contains(&t(name))) && !names.contains(&t("u")), "{sql}");
        }
        assert_eq!(read("SELECT `d`.`f`(1)"), Write(None));
    }

    #[test]
    fn only_some_statements_end_a_transaction() {
        assert_eq!([read("COMMIT"), read("ROLLBACK")], [Commit, Rollback]);
        assert_eq!([read("SAVEPOINT `A`"), read("ROLLBACK TO `a`")], [Savepoint("a".into()), RollbackTo("a".into())]);
        assert_eq!(read("XA COMMIT X'6A',X'',1 ONE PHASE"), XaCommit(Xid("X'6a',X'',1".into())));
    }
}

//! Transactions, compression, and logs that must not be trusted.

use mysql_async::binlog::BinlogVersion::Version4;
use mysql_async::binlog::events::{BinlogEventFooter, FormatDescriptionEvent};

use super::values::{all_types, table_of};
use super::*;

/// What the events say, in a word or two each, and their GTIDs.
fn outline(events: &[Raw]) -> (String, GtidSet) {
    let (mut decoder, mut gtids) = (Decoder::default(), GtidSet::default());
    let words = events.iter().filter_map(|event| match decoder.decode(event).unwrap() {
        Event::Begin(Begin { gtid, opens, xa, time_us }) => {
            assert!((time_us - decoder.place().time_us).abs() < 600_000_000);
            gtids.add(&gtid.unwrap());
            opens.then(|| xa.map_or("Begin".into(), |xid| format!("{:?}", Statement::XaStart(xid))))
        }
        Event::Rows(rows) => Some(rows.op.as_str().into()),
        Event::Statement(Statement::Truncate(table)) => Some(format!("Truncate({})", table.name)),
        Event::Statement(statement) => Some(format!("{statement:?}")),
        Event::Commit => Some("Commit".into()),
        Event::XaPrepare { xid, .. } => Some(format!("Prepare({xid})")),
        Event::Table(_) | Event::Rotate { .. } | Event::Heartbeat | Event::Other => None,
    });
    (words.collect::<Vec<_>>().join(" "), gtids)
}

fn error(events: &[Raw]) -> String {
    let mut decoder = Decoder::default();
    events.iter().find_map(|event| decoder.decode(event).err()).unwrap().to_string()
}

/// The event with other bytes, which keep its checksum or go without one.
fn edited(event: &Raw, checksum: bool, edit: impl FnOnce(&mut Vec<u8>)) -> Raw {
    let mut bytes = Vec::new();
    event.write(Version4, &mut bytes).unwrap();
    bytes.truncate(19 + event.data().len() + if checksum { 4 } else { 0 });
    edit(&mut bytes);
    let len = bytes.len() as u32;
    bytes[9..13].copy_from_slice(&len.to_le_bytes());
    let footer = if checksum { event.footer() } else { BinlogEventFooter::default() };
    Raw::read(&FormatDescriptionEvent::new(Version4).with_footer(footer), &*bytes).unwrap()
}

fn place_of(events: &[Raw], kinds: &[u8]) -> usize {
    events.iter().position(|event| kinds.contains(&event.header().event_type_raw())).unwrap()
}

#[tokio::test]
async fn transactions_have_their_bounds_and_gtids() {
    for flavour in Flavour::ALL {
        let bench = Bench::new(flavour, "DEFAULT").await;
        bench.db.execute("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE `é\"` (id int) ENGINE=MyISAM");
        let sql = r#"BEGIN; INSERT INTO t VALUES (1); SAVEPOINT A; UPDATE t SET id = 2; DELETE FROM t; COMMIT;
            INSERT INTO `é"` VALUES (1);
            XA START 'j', 'b', 7; INSERT INTO t VALUES (3); XA END 'j', 'b', 7; XA PREPARE 'j', 'b', 7;
            XA ROLLBACK 'j', 'b', 7;
            SET sql_mode = ANSI_QUOTES; /* c */ TRUNCATE /*!999999 x */ "é""";
            SET NAMES latin1; SET @s = CONCAT('TRUNCATE `', _latin1 x'e9', '"`'); PREPARE s FROM @s; EXECUTE s"#;
        let events = bench.log(sql).await;
        let xid = "X'6a',X'62',7";
        let expected = format!(
            "Begin insert Savepoint(\"a\") update delete Commit Begin insert Commit XaStart(Xid({xid:?})) insert XaEnd \
             Prepare({xid}) XaRollback(Xid({xid:?})) Truncate(é\") Truncate(é\")"
        );
        let (words, gtids) = outline(&events);
        assert_eq!(words, expected);
        let executed =
            bench.db.value(if bench.is_mariadb() { "SELECT @@gtid_binlog_pos" } else { "SELECT @@gtid_executed" });
        let executed: GtidSet = executed.parse().unwrap();
        assert!(executed.covers(&gtids) && if bench.is_mariadb() { gtids == executed } else { gtids.count() == 6 });
    }
}

#[tokio::test]
async fn a_stream_resumes_after_tagged_gtids() {
    let bench = Bench::new(Flavour::MySql, "DEFAULT").await;
    let before: GtidSet = bench.db.value("SELECT @@gtid_executed").parse().unwrap();
    let (_, gtids) = outline(&bench.log("SET gtid_next = 'AUTOMATIC:night'; CREATE TABLE t (id int)").await);
    assert_eq!(gtids.to_string(), bench.db.value("SELECT CONCAT(@@server_uuid, ':night:1')"));
    let executed: GtidSet = format!("{before},{gtids}").parse().unwrap();
    assert_eq!(executed.to_string(), bench.db.value("SELECT @@gtid_executed"));
    bench.db.execute("TRUNCATE t");
    let request = BinlogStreamRequest::new(1).with_gtid().with_gtid_set(executed.sids().unwrap()).with_non_blocking();
    let events: Vec<_> = bench.connect().await.get_binlog_stream(request).await.unwrap().try_collect().await.unwrap();
    assert_eq!(outline(&events).0, "Truncate(t)");
}

#[tokio::test]
async fn rotations_name_their_files_with_and_without_checksums() {
    for flavour in Flavour::ALL {
        let bench = Bench::new(flavour, "DEFAULT").await;
        for checksum in ["NONE", "CRC32"] {
            let (events, mut decoder) =
                (bench.log(&format!("SET GLOBAL binlog_checksum = {checksum}")).await, Decoder::default());
            let files = events.iter().filter_map(|event| match decoder.decode(event).unwrap() {
                Event::Rotate { file, .. } => Some(file),
                _ => None,
            });
            let mut files: Vec<_> = files.collect();
            files.dedup();
            let known: Vec<_> = bench.db.query("SHOW BINARY LOGS").into_iter().flat_map(|row| row[0].clone()).collect();
            assert_eq!(files, known[known.len() - 2..], "{flavour:?} {checksum}");
        }
    }
}

#[tokio::test]
async fn compressed_events_give_their_rows_or_an_error() {
    for flavour in Flavour::ALL {
        let bench = Bench::new(flavour, "DEFAULT").await;
        bench.db.execute("CREATE TABLE t (id int PRIMARY KEY, a text)");
        bench.db.execute(if bench.is_mariadb() { "SET GLOBAL log_bin_compress = ON" } else { "DO 0" });
        let setting = if bench.is_mariadb() { "" } else { "SET binlog_transaction_compression = ON;" };
        let long = "x".repeat(2000);
        let sql = format!(
            "{setting} BEGIN; INSERT INTO t VALUES (1, '{long}'); UPDATE t SET id = 2; DELETE FROM t; COMMIT;
             TRUNCATE /* {long} */ t"
        );
        let (mut events, definition) = (bench.log(&sql).await, bench.definition("t").await);
        let expected = [row(["1", &long]), row(["1", &long, "2", &long]), row(["2", &long])];
        assert_eq!(rows_of(&events, &definition).unwrap(), expected);
        assert_eq!(outline(&events).0, "Begin insert update delete Commit Truncate(t)");
        let packed = place_of(&events, &[40, 166]);
        if bench.is_mariadb() {
            events[packed] = edited(&events[packed], false, |bytes| *bytes.last_mut().unwrap() ^= 1);
            assert!(error(&events).contains("malformed"));
        } else {
            // This is what the driver makes of a payload that it cannot unpack.
            events.retain(|event| event.footer().get_checksum_enabled());
            assert!(error(&events).contains("cannot be unpacked"));
        }
    }
}

#[tokio::test]
async fn a_damaged_or_unknown_event_is_an_error() {
    let bench = Bench::new(Flavour::MariaDb, "DEFAULT").await;
    let events = bench.log("CREATE TABLE t (id int); INSERT INTO t VALUES (1)").await;
    let rows = &events[place_of(&events, &[23])];
    assert!(error(&[edited(rows, true, |bytes| bytes[30] ^= 1)]).contains("checksum"));
    assert!(error(&[edited(rows, false, |bytes| bytes[4] = 26)]).contains("incident"));
    assert!(error(&[edited(rows, false, |bytes| bytes[4] = 99)]).contains("unknown event of type 99"));
    let ignorable = edited(rows, false, |bytes| (bytes[4], bytes[17]) = (99, 0x80));
    assert!(matches!(Decoder::default().decode(&ignorable), Ok(Event::Other)));
}

#[tokio::test]
async fn a_column_that_a_row_lacks_is_not_null() {
    for flavour in Flavour::ALL {
        let bench = Bench::new(flavour, "DEFAULT").await;
        bench.db.execute("CREATE TABLE t (id int PRIMARY KEY, a int); INSERT INTO t VALUES (1, 1)");
        let events = bench.log("SET binlog_row_image = MINIMAL; DELETE FROM t").await;
        let error = rows_of(&events, &bench.definition("t").await).unwrap_err();
        assert!(error.cause().contains("binlog_row_image") && error.column() == Some("a"), "{error}");
    }
}

#[tokio::test]
async fn rows_do_not_fit_a_later_definition() {
    for (flavour, metadata, change, what) in [
        (Flavour::MariaDb, "DEFAULT", "ADD c int AFTER id", "3 columns, and the definition 4"),
        (Flavour::MariaDb, "DEFAULT", "MODIFY b varchar(6)", "another type"),
        (Flavour::MySql, "DEFAULT", "MODIFY a int unsigned", "another sign"),
        (Flavour::MySql, "DEFAULT", "MODIFY b varchar(20) CHARSET latin1", "another character set"),
        (Flavour::MariaDb, "FULL", "RENAME COLUMN a TO z", "another name"),
    ] {
        let bench = Bench::new(flavour, metadata).await;
        let sql = format!(
            "CREATE TABLE t (id int PRIMARY KEY, a int, b varchar(5)); INSERT INTO t VALUES (1, 1, ''); ALTER TABLE t {change}"
        );
        let error = rows_of(&bench.log(&sql).await, &bench.definition("t").await).unwrap_err();
        assert!(error.cause().contains(what), "{error}");
    }
}

#[tokio::test]
async fn generated_hidden_and_unwanted_columns_keep_the_others_in_place() {
    for (flavour, metadata) in Flavour::ALL.into_iter().flat_map(|flavour| [(flavour, "DEFAULT"), (flavour, "FULL")]) {
        let bench = Bench::new(flavour, metadata).await;
        let index = if bench.is_mariadb() { "UNIQUE (b)" } else { "KEY ((a + 2))" };
        let sql = format!(
            "CREATE TABLE t (id int PRIMARY KEY, a int, v int AS (a + 1) VIRTUAL, i int INVISIBLE DEFAULT 9, b text, {index});
             ALTER TABLE t ADD z bigint; INSERT INTO t (id, a, b, z) VALUES (1, 2, 'x', 4); UPDATE t SET z = 5; DELETE FROM t"
        );
        let (events, definition) = (bench.log(&sql).await, bench.definition("t").await);
        let [old, new] = ["4", "5"].map(|z| row(["1", "2", "3", "9", "x", z]).unwrap());
        assert_eq!(rows_of(&events, &definition).unwrap(), [old.clone(), [old, new.clone()].concat(), new].map(Ok));
        let table = Arc::new(definition.table_of(&[0, 5], ZeroDates::Reject).unwrap());
        let some = RowCodec::of(&definition, table, ZeroDates::Reject).unwrap();
        assert_eq!(logged(&events, &definition, &some).unwrap()[1], row(["1", "4", "1", "5"]));
    }
}

#[tokio::test]
async fn no_bytes_make_the_decoder_panic() {
    let mut random = fastrand::Rng::with_seed(4);
    for flavour in Flavour::ALL {
        let bench = Bench::new(flavour, "FULL").await;
        let more = match flavour {
            Flavour::MariaDb => "SET GLOBAL log_bin_compress = ON; UPDATE t SET id = 9 WHERE id = 0".into(),
            Flavour::MySql => format!(
                "SET binlog_row_value_options = PARTIAL_JSON, gtid_next = 'AUTOMATIC:fuzz';
                 UPDATE t SET c{0} = JSON_SET(c{0}, '$.bb[1]', 1) WHERE id = 0",
                all_types(flavour).len() - 1
            ),
        };
        let events = bench.log(&format!("{} {more}", table_of(&all_types(flavour)).0)).await;
        let definition = bench.definition("t").await;
        let (codec, map) = (codec(&definition, ZeroDates::Reject), &events[place_of(&events, &[19])]);
        let (description, mut errors) = (&events[place_of(&events, &[15])], 0);
        for _ in 0..1200 {
            let victim = &events[random.usize(2..events.len())];
            let damaged = edited(victim, false, |bytes| {
                for _ in 0..random.usize(1..8) {
                    let at = random.usize(19..bytes.len());
                    bytes[at] = [0, 1, 254, 255, random.u8(..)][random.usize(..5)];
                }
                bytes.truncate(if random.u8(..8) == 0 { random.usize(19..bytes.len()) } else { bytes.len() });
            });
            let events = [description.clone(), map.clone(), damaged];
            errors += usize::from(logged(&events, &definition, &codec).is_err());
        }
        assert!((100..1200).contains(&errors), "{errors}");
    }
}

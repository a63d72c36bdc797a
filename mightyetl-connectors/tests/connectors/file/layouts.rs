//! CSV as people save it.

use std::convert::identity;

use super::*;

const CLEAN: &str = "id,name\n1,Zoë\n2,Al\n";
const ROWS: [&str; 2] = ["id=1|name=Zoë", "id=2|name=Al"];

#[tokio::test]
async fn untidy_files_give_the_rows_of_a_clean_one() {
    let texts = [
        CLEAN,
        "id;name\r\n1;Zoë\r\n2;Al",
        "id\tname\r1\tZoë\r2\tAl\r",
        "id|name\n1|Zoë\n2|Al\n",
        "\u{feff}sep=^\r\nid^name\r\n1^Zoë\r\n2^Al\r\n",
        "\"sep=;\"\nid;name\n1;Zoë\n2;Al\n",
        "\n\n id , name\u{a0}\n\n1,Zoë\n,\n  \n,,,\n2,Al\n\n",
        "id,name,,\n1,Zoë,,\n2,Al\n",
        "\"id\", \"name\"\n\"1\", \"Zoë\"\n\"\",\"\"\n\"2\", \"Al\"\n",
        "Customers\nid,name\n1,Zoë\n2,Al\n",
        "Customers 2024;\nExported today;\n;\nid;name\n1;Zoë\n2;Al\n",
        "Customers, March\nid;name\n1;Zoë\n2;Al\n",
        "\"Customers, March\",,\n,,\nid,name,\n1,Zoë,\n2,Al,\n",
    ];
    for text in texts {
        assert_eq!(rows_of("a.CSV", text, identity).await.expect(text), ROWS, "{text:?}");
    }
    let utf16 = |text: &str, to: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(to).collect::<Vec<_>>();
    let marked = format!("\u{feff}{CLEAN}");
    for bytes in [
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(CLEAN, u16::to_le_bytes),
        gzip(utf16(&marked, u16::to_le_bytes)),
        [gzip(&CLEAN[..9]), gzip(&CLEAN[9..])].concat(),
    ] {
        assert_eq!(rows_of("a.csv.gz", bytes, identity).await.unwrap(), ROWS);
    }
}

#[tokio::test]
async fn the_separator_and_the_header_are_found_by_the_rows() {
    for (text, expected) in [
        ("id;price\n1;2,50\n2;3,00\n", &["id=1|price=2,50", "id=2|price=3,00"][..]),
        ("Sales, March\nid;price\n1;2,50\n2;3,00\n", &["id=1|price=2,50", "id=2|price=3,00"]),
        ("Sales, March\n\nid,a,b\n1,x,y\n", &["id=1|a=x|b=y"]),
        ("id,tags\n1,a|b|c\n2,d|e|f\n", &["id=1|tags=a|b|c", "id=2|tags=d|e|f"]),
        ("People\n\nname,city\nAl,Rome\n", &["name=Al|city=Rome"]),
        ("note\na;b\nc\nd\n", &["note=a;b", "note=c", "note=d"]),
        ("name,city\nAl,\nBo,Rome\n", &["name=Al|city=∅", "name=Bo|city=Rome"]),
        ("name,n\nAl,none\nBo,1\nCy,2\n", &["name=Al|n=none", "name=Bo|n=1", "name=Cy|n=2"]),
        (",name\n0,Al\n1,Bo\n", &["column_1=0|name=Al", "column_1=1|name=Bo"]),
        ("name,\nAl,\nBo,\n", &["name=Al", "name=Bo"]),
        ("id,name\n", &[]),
        ("", &[]),
    ] {
        assert_eq!(rows_of("a.csv", text, identity).await.expect(text), expected, "{text:?}");
    }
}

#[tokio::test]
async fn what_can_be_read_in_two_ways_is_refused_and_an_option_decides() {
    for (text, parts) in [
        ("a;b,c\nd;e,f\n", &["ambiguous", "`delimiter`"][..]),
        ("place\nRome, Italy\nParis, France\n", &["ambiguous", "line 2", "`header_line`"]),
        ("People\nname,city\nAl,Rome\n", &["ambiguous", "`header_line`"]),
        ("Sales, March\nid,name\n1,Al\n2,Bo\n", &["ambiguous", "`header_line`"]),
        ("first,last\nAl,B,x\nCy,D,y\n", &["ambiguous", "`header_line`"]),
        ("1,Zoë\n2,Al\n", &["ambiguous", "`columns`"]),
        ("price\n1,5\n2,5\n", &["ambiguous"]),
        ("Report,,By Al\nid,name,amount\n1,a,5\n", &["ambiguous", "line 2"]),
        ("Account,ABC\nCurrency,EUR\n\ndate,amount\n2024-05-01,5\n", &["ambiguous", "line 4"]),
        ("People\n\nname\nAl\n", &["ambiguous", "line 3"]),
        ("2024-05-01T10:00:00Z,in,Al\n2024-05-01T11:00:00Z,out,Al\n", &["ambiguous", "`columns`"]),
        // Neither row above the one that does not fit is a title.
        ("name\nAl\nSmith, Jo\nBo\nCy\n", &["ambiguous", "line 3"]),
        ("name,\nAl,\nBo,x\nCy,5\n", &["ambiguous", "line 3"]),
        (",n\nAl,none\nBo,5\n", &["ambiguous", "line 2"]),
    ] {
        assert_says(rows_of("a.csv", text, identity).await, parts);
    }
    let below = rows_of("a.csv", "It's \"mine\nname,city\nAl,Rome\n", |source| source.header_line(2));
    assert_eq!(below.await.unwrap(), ["name=Al|city=Rome"]);
    assert_eq!(rows_of("a.csv", "1,Zoë\n2,Al\n", |source| source.columns(["id", "name"])).await.unwrap(), ROWS);
    assert_eq!(rows_of("a.csv", "a;b,c\nd;e,f\n", |source| source.delimiter(';')).await.unwrap(), ["a=d|b,c=e,f"]);
}

#[tokio::test]
async fn values_keep_their_text() {
    let text = "a,b,c\r\n007,,\"\"\r\n\"x\r\ny\",\"say \"\"hi\"\"\", 5\" nail \r\n";
    let second = "a=x\r\ny|b=say \"hi\"|c= 5\" nail ";
    assert_eq!(rows_of("a.csv", text, identity).await.unwrap(), ["a=007|b=∅|c=", second]);
    assert_eq!(rows_of("a.csv", text, |source| source.keep_empty(true)).await.unwrap()[0], "a=007|b=|c=");
    assert_eq!(rows_of("a.csv", text, |source| source.keep_empty(false)).await.unwrap()[0], "a=007|b=∅|c=∅");
    assert_eq!(rows_of("a.csv", "\"a\",\"b\"\n\"1\",\"\"\n", identity).await.unwrap(), ["a=1|b=∅"]);
    let plain = rows_of("a.tsv", "a\tb\n\"Hi\" she said\tx\n", |source| source.quotes(false));
    assert_eq!(plain.await.unwrap(), ["a=\"Hi\" she said|b=x"]);
}

#[tokio::test]
async fn broken_rows_are_errors_with_their_line() {
    for (text, parts) in [
        (&b"a,b\n\"x\ny\",2\n1,2,3\n1,2\n"[..], &["3 fields", "a.csv line 4"][..]),
        (b"a,b\n1,2\n1\n", &["1 fields", "line 3"]),
        (b"a,b\n1,2\n3,\"x\n4,5\n", &["not closed", "line 3"]),
        (b"a,b\n1,\"x\n2,\"y\"\n", &["not closed", "line 2"]),
        (b"a,b\n1,\"x\"y\n", &["closing quote", "line 2"]),
        (b"id,name, ID\n1,2,3\n", &["duplicate", "line 1"]),
        (b"a,b\n1,x\n2,\"\nZo\xeb\"\n", &["`encoding`", "line 4"]),
        (b"\xff\xfea\0\n\0\0\xd8x\0", &["`encoding`", "line 2"]),
        (b"PK\x03\x04", &["spreadsheet"]),
    ] {
        assert_says(rows_of("a.csv", text, identity).await, parts);
    }
    let latin = rows_of("a.csv", b"id;name\n1;Zo\xeb\n2;Al\n", |source| source.encoding("windows-1252"));
    assert_eq!(latin.await.unwrap(), ROWS);
    let packed = gzip(CLEAN);
    assert_says(rows_of("a.csv.gz", &packed[..packed.len() - 6], identity).await, &["cannot read"]);
}

#[tokio::test]
async fn the_files_of_a_pattern_share_their_columns_in_any_case_and_order() {
    let folder = Folder::new();
    folder.write("people-1.csv", "id,name\n1,Zoë\n");
    folder.write("people-2.csv", "");
    folder.write("people-3.csv", " NAME ;Id\nAl;2\n");
    folder.write(".people-4.csv", "a lock");
    let recorder = Recorder::default();
    Pipeline::new("test", FileSource::new(folder.path("people-*.csv"))).to(recorder.clone()).run().await.unwrap();
    assert_eq!(shown(&recorder), ROWS);
    assert_eq!(recorder.changes()[0].table.name, "people");
    assert_eq!(rows(FileSource::new(folder.path("*.csv"))).await.unwrap(), ROWS);
    assert_eq!(rows(FileSource::new(folder.write("all [1].txt", CLEAN))).await.unwrap(), ROWS);

    folder.write("people-5.csv", "id,name,city\n3,Bo,Rome\n");
    assert_says(rows(FileSource::new(folder.path("*.csv"))).await, &["only one of", "people-5.csv", "city"]);
    assert_says(rows(FileSource::new(folder.path("*.json"))).await, &["no file matches"]);
}

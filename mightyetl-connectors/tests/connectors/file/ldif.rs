//! Reading LDIF.

use std::convert::identity;

use mightyetl_connectors::file::FileStep;
use mightyetl_core::testkit::check_source;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

async fn read(ldif: impl AsRef<[u8]>) -> Result<Vec<String>> {
    rows_of("a.ldif", ldif, identity).await
}

#[tokio::test]
async fn f8_a_fold_takes_one_space_and_may_be_anywhere() {
    let ldif = b"version: 1\nd\n n: cn=a,\n dc=x\no: two\n  words\n \n !\ncn: Zo\xc3\n \xab \xe2\n \x82\n \xac\nsn:\n : Wm/\n Dqw==";
    let expected = ["dn=cn=a,dc=x|o=two words!|cn=Zoë €|sn=Zoë"];
    assert_eq!(read(ldif).await.unwrap(), expected);
    let crlf: Vec<_> = ldif.split(|&byte| byte == b'\n').collect();
    assert_eq!(read(crlf.join(&b"\r\n"[..])).await.unwrap(), expected);
}

#[tokio::test]
async fn f8_files_as_people_save_them_give_the_same_rows() {
    let clean = "dn: cn=a\ncn: a\n\ndn: cn=b\ncn: b\n\n";
    let searched = "# extended LDIF\n#\n\n# a long\n  comment\ndn: cn=a\n# inside\n it\ncn: a\n\n# search reference\n\
                    ref: ldap://other/dc=x\n\nsearch: 2\nresult: 0 Success\n\ndn: cn=b\ncn: b\n\n# numEntries: 2\n";
    for saved in [
        clean.trim_end().into(),
        format!("\u{feff}\r\n{}", clean.replace('\n', "\r\n")).into_bytes(),
        clean.replace('\n', "\r").into_bytes(),
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        gzip(clean),
        "version: 1\n\n\nDN:cn=a\ncn:   a\n\t\nversion: 1\ndn: cn=b\nCN: b".into(),
        "dn: cn=a\ncn: a\n   \n# next\ndn: cn=b\ncn:: Yg \n".into(),
        searched.into(),
    ] {
        let text = String::from_utf8_lossy(&saved).into_owned();
        assert_eq!(read(saved).await.expect(&text), ["dn=cn=a|cn=a", "dn=cn=b|cn=b"], "{text}");
    }
    let latin = rows_of("a.LDF", b"dn: cn=Zo\xeb\n", |source| source.encoding("windows-1252").columns(["sn"])).await;
    assert_eq!(latin.unwrap(), ["dn=cn=Zoë|sn=∅"]);
    assert!(read("version: 1\n").await.unwrap().is_empty());
}

#[tokio::test]
async fn f9_attributes_repeat_ignore_case_and_may_be_binary() {
    let ldif = "dn:: Y249Wm/Dqw==\nmail: one\nkey: text\nobjectGUID: ab\ncn;x-a;lang-fr: c\no:\n\n\
                dn: cn=b\nmail: a,\"b\"\nkey:: /wA=\nCN;LANG-FR;x-a: d\nMAIL: NULL\ncn: e \n";
    let expected = [
        r"dn=cn=Zoë|mail={one}|key=\x74657874|objectGUID=\x6162|cn;x-a;lang-fr=c|o=|cn=∅",
        r#"dn=cn=b|mail={"a,\"b\"","NULL"}|key=\xff00|objectGUID=∅|cn;x-a;lang-fr=d|o=∅|cn=e "#,
    ];
    assert_eq!(read(ldif).await.unwrap(), expected);
}

#[tokio::test]
async fn f9_change_records_are_changes() {
    let ldif = "dn: cn=a,dc=x\nchangetype: add\ncn: a\no: b\n\n\
                dn: cn=a,dc=x\ncontrol: 1.2.3 false\nchangetype: Modify \nreplace: cn\ncn: c\n-\ndelete: o\n\n\
                dn: cn=a,dc=x\nchangetype: modify\nadd: o\no: d\n-\n\n\
                dn: cn=a,dc=x\nchangetype: moddn\nnewrdn: cn=e\ndeleteoldrdn: 1\n\n\
                dn: cn=e,dc=x\nchangetype: delete\n";
    let (folder, recorder) = (Folder::new(), Recorder::default());
    Pipeline::new("test", FileSource::new(folder.write("a.ldif", ldif))).to(recorder.clone()).run().await.unwrap();
    let changes = recorder.changes().into_iter().filter(|change| change.op.is_row()).map(|change| {
        let cells: Vec<_> = change.before.iter().chain(&change.after).map(|it| it.as_deref().unwrap_or("∅")).collect();
        format!("{} {}", change.op.as_str(), cells.join("|").replace("<unchanged>", "?"))
    });
    let expected = [
        "insert cn=a,dc=x|a|b|∅",
        "update cn=a,dc=x|c|∅|∅",
        r#"update cn=a,dc=x|?|?|{"version":1,"changes":[{"op":"add","column":"o","values":["d"]}]}"#,
        "update cn=a,dc=x|?|?|?|cn=e,dc=x|?|?|∅",
        "delete cn=e,dc=x|?|?|∅",
    ];
    assert_eq!(changes.collect::<Vec<_>>(), expected);
}

#[tokio::test]
async fn a_bad_record_names_its_line_and_no_value() {
    for (lines, cause) in [
        ("cn: a\nsecret", "at line 5: a line has no colon"),
        ("cn:: secret!", "not base64"),
        ("my secret: a", "a name that none can have"),
        ("cn: a\ndn: cn=secret", "second `dn:`"),
        ("cn: a\nchangetype: delete", "lines of a change"),
        ("replace: cn\ncn: secret", "no `changetype:`"),
        ("changetype: secret", "unknown"),
        ("changetype: delete\ncn: secret", "further lines"),
        ("changetype: modify\ncn: secret", "does not say what it does"),
        ("changetype: modify\ndelete: cn\nsn: secret", "not of the attribute"),
        ("changetype: modify\nadd: cn\n-", "needs values"),
        ("changetype: modrdn\nnewrdn: cn=secret", "rename is malformed"),
        ("changetype: modrdn\nnewrdn: cn=secret,o=b\ndeleteoldrdn: 1", "rename is malformed"),
        ("control: 1.2.840.113556.1.4.805 true\nchangetype: delete", "critical control"),
    ] {
        let outcome = read(format!("dn: cn=good\n\ndn: cn=bad\n{lines}\n")).await;
        assert!(!format!("{outcome:?}").contains("secret"), "{outcome:?}");
        assert_says(outcome, &[cause, "a.ldif line 3"]);
    }
    assert_says(read("cn: a\n").await, &["does not start with `dn:`"]);
    assert_says(read("version: 2\ndn: cn=a\n").await, &["version 1"]);
    assert_says(read("dn: cn=a\n\nsearch: 2\nresult: 4 Size limit exceeded\n").await, &["result 4", "lacks entries"]);
    assert_says(read("ref: ldap://other\ndn: cn=a\n").await, &["no empty line"]);
    let long = format!("dn: cn=a\n{}", "member: cn=b\n".repeat(20_000));
    assert_eq!(read(&long).await.unwrap()[0].matches("cn=b").count(), 20_000);
    assert_says(rows_of("a.ldif", long, |source| source.max_record_bytes(100_000)).await, &["`max_record_bytes`"]);
}

#[tokio::test]
async fn f9_urls_are_refused_but_inside_a_named_folder() {
    let folder = Folder::new();
    let (inside, outside) = (folder.write("photos/a b.txt", "inside"), folder.write("other.txt", "outside"));
    let source = |url: String| FileSource::new(folder.write("a.ldif", format!("dn: cn=a\no:< {url}\n")));
    let allowing = |url| source(url).url_folder(folder.path("photos"));
    let url = |path: &PathBuf| format!("file://{}", path.display()).replace(' ', "%20");
    assert_says(rows(source(url(&inside))).await, &["`url_folder`"]);
    assert_eq!(rows(allowing(url(&inside))).await.unwrap(), ["dn=cn=a|o=inside"]);
    for url in [url(&outside), url(&folder.path("photos/../other.txt")), "file:../other.txt".into()] {
        assert_says(rows(allowing(url)).await, &["no file in `url_folder`"]);
    }
    assert_says(rows(allowing("urn:example:a".into())).await, &["not of a local file"]);
    let large = folder.write("photos/large.txt", "x".repeat(2000));
    assert_says(rows(allowing(url(&large)).max_record_bytes(1000)).await, &["`max_record_bytes`"]);
}

#[tokio::test]
async fn it_resumes_from_any_checkpoint() {
    let folder = Folder::new();
    folder.write("a-1.ldif", b"version: 1\n\ndn: cn=1\n\n# two\ndn: cn=2\ncn: \xc3\n \xab\n  \ndn: cn=3");
    folder.write("a-2.ldif", "dn: cn=4\r\ncn: a\r\ncn: b\r\n\r\ndn: cn=5\r\nsn:: /w==\r\n\r\n# end");
    let changes = check_source(async |_| || FileSource::new(folder.path("a-*.ldif"))).await;
    assert_eq!(changes.iter().filter(|change| change.op == Op::Read).count(), 5);
}

#[tokio::test]
async fn a_step_joins_the_entries_of_a_file() {
    let (folder, recorder) = (Folder::new(), Recorder::default());
    folder.write("a.ldif", "dn: cn=1\no: a\n\ndn: cn=2\no: b\no: c\n");
    let step = FileStep::new(folder.path("{{ key }}.ldif")).build().unwrap();
    let pipeline = Pipeline::new("test", FileSource::new(folder.write("keys.csv", "key\na\n")));
    pipeline.transform(step).to(recorder.clone()).run().await.unwrap();
    assert_eq!(shown(&recorder), ["key=a|dn=cn=1|o={a}", "key=a|dn=cn=2|o={b,c}"]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(24)
    })]

    #[test]
    fn f8_the_width_of_folding_changes_nothing(value in "[a€ë😀][a €ë😀:#]{0,12}", width in 1usize..9) {
        let fold = |line: String| line.as_bytes().chunks(width).collect::<Vec<_>>().join(&b"\r\n "[..]);
        let ldif = [fold("dn: cn=a".into()), fold(format!("o: {value}"))].join(&b"\r\n"[..]);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        prop_assert_eq!(runtime.block_on(read(ldif)).unwrap(), [format!("dn=cn=a|o={value}")]);
    }
}

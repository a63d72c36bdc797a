//! Fused steps between two databases.

use mightyetl_test_servers::Postgres;

use crate::support::Job;

#[test]
fn a_replica_holds_the_filtered_masked_and_renamed_rows_of_its_source() {
    let [source, target] = [(); 2].map(|()| Postgres::shared().database());
    source.execute(
        "CREATE TABLE orders (id int PRIMARY KEY, status text, owner_id int, card text DEFAULT 'secret', total text,
            notes text);
        CREATE INDEX by_owner ON orders (owner_id);
        CREATE TABLE users (email text PRIMARY KEY, seen text);
        INSERT INTO orders SELECT n, (ARRAY['open', 'paid'])[n % 2 + 1], n, 'secret', ' 1.5', 'n' FROM generate_series(1, 5) n;
        INSERT INTO users VALUES ('a@b', '01.07.2024 12:00'), ('c@d', NULL)",
    );
    let descriptor = format!(
        r#"extract:
  - {{ type: postgres, config: {{ url: "{}" }} }}
  - {{ type: drop, config: {{ table: orders, columns: [notes] }} }}
  - {{ type: filter, config: {{ table: orders, columns: {{ status: {{ equals: paid }}, id: {{ max: 100 }} }} }} }}
  - {{ type: cast, config: {{ table: orders, columns: {{ total: "decimal(6,2)" }} }} }}
  - {{ type: validate, config: {{ table: orders, columns: {{ total: {{ required: true, min: 0 }} }} }} }}
  - {{ type: compute, config: {{ table: orders, columns: {{ label: "no. {{{{ id }}}}" }} }} }}
  - {{ type: mask, config: {{ table: orders, redact: [card] }} }}
  - {{ type: rename, config: {{ table: orders, columns: {{ owner_id: product_id }}, tables: {{ orders: sales.paid }} }} }}
  - {{ type: mask, config: {{ table: users, hash: [email], key: 0123456789abcdef }} }}
  - {{ type: locale, config: {{ table: users, from: de, timestamps: [seen], from_zone: Europe/Berlin }} }}
consume: [{{ type: postgres, config: {{ url: "{}" }} }}]"#,
        source.url(),
        target.url(),
    );
    let job = Job::new(&descriptor.replace("[card]", "[crad]"));
    let ended = job.run("check").expect_code(1);
    assert!(format!("{}{}", ended.stdout, ended.stderr).contains("did you mean `card`?"));
    job.rewrite(&descriptor);

    let rows = || target.value("SELECT string_agg(paid::text, ' ' ORDER BY id) FROM sales.paid");
    job.run("run --until-caught-up").expect_code(0);
    assert_eq!(rows(), r#"(1,paid,1,***,1.50,"no. 1") (3,paid,3,***,1.50,"no. 3") (5,paid,5,***,1.50,"no. 5")"#);
    let columns =
        "SELECT string_agg(concat_ws(' ', attname, format_type(atttypid, atttypmod), nullif(atthasdef, false)), ', '
        ORDER BY attnum) FROM pg_attribute WHERE attrelid = 'sales.paid'::regclass AND attnum > 0";
    assert_eq!(
        target.value(columns),
        "id integer, status text, product_id integer, card text, total numeric(6,2), label text"
    );
    assert!(target.value("SELECT pg_get_indexdef('sales.by_owner'::regclass)").ends_with("(product_id)"));

    source.execute(
        "UPDATE orders SET status = 'open' WHERE id = 1; UPDATE orders SET status = 'paid' WHERE id = 2;
        UPDATE orders SET total = '9' WHERE id = 4; DELETE FROM orders WHERE id = 4;
        UPDATE orders SET id = 6 WHERE id = 3; UPDATE orders SET id = 500 WHERE id = 5;
        ALTER TABLE orders ADD extra int DEFAULT 7; UPDATE orders SET total = '2' WHERE id = 6;
        UPDATE users SET email = 'e@f' WHERE email = 'a@b'; DELETE FROM users WHERE email = 'c@d'",
    );
    job.run("run --until-caught-up").expect_code(0);
    assert_eq!(rows(), r#"(2,paid,2,***,1.50,"no. 2",7) (6,paid,3,***,2.00,"no. 6",7)"#);
    let users = "SELECT string_agg(length(email) || ' ' || (seen AT TIME ZONE 'UTC'), ', ') FROM users";
    assert_eq!(target.value(users), "64 2024-07-01 10:00:00");
    job.run("drop").expect_code(0);
}

//! Accounts, tokens and the limits on signing in.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;

use axum::Router;
use axum::routing::get;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use mightyetl::postgres::{Settings, batches};
use mightyetl::server::{Admin, Auth, Config, Principal};
use mightyetl_test_servers::{Database, Postgres, eventually};
use serde_json::{Value, json};

use super::support::{PASSWORD, Reply, Request, Service, USER, basic};

const SECRET: &str = "pässword: with a colon";
/// Made by the C library's `crypt`, of `OLDER` and of 72 times `x` followed by `tail`.
const OLDER_HASH: &str = "$2a$04$abcdefghijklmnopqrstuu2.9Qvc82iRlV4Gg60o720EIDvlEBYIO";
const CUT_HASH: &str = "$2y$04$abcdefghijklmnopqrstuubzadhGtS2zEF.gu0yd0opP6cVzb.e0i";
const OLDER: &str = "an older password";

fn start(variables: &[(&str, &str)]) -> (Database, Service) {
    let database = Postgres::shared().database();
    let service = Service::start(&database, variables);
    (database, service)
}

fn login(name: &str, password: &str) -> String {
    json!({ "username": name, "password": password }).to_string()
}

fn admin_login(name: &str) -> String {
    json!({ "username": name, "password": SECRET, "roles": ["ROLE_ADMIN"] }).to_string()
}

fn insert_account(database: &Database, name: &str, hash: &str) {
    database.execute(&format!(
        "INSERT INTO users (username, password) VALUES ('{name}', '{hash}');
         INSERT INTO user_roles SELECT u.id, r.id FROM users u, roles r
         WHERE username = '{name}' AND name = 'ROLE_USER'"
    ));
}

fn post_as(service: &Service, path: &str, authorization: &str) -> Request {
    service.request("POST", path).anonymous().header("Authorization", authorization)
}

fn sign_in(service: &Service, name: &str, password: &str) -> Reply {
    service.request("POST", "/auth/signin").anonymous().send(login(name, password))
}

#[track_caller]
fn bearer(service: &Service, name: &str, password: &str) -> String {
    format!("Bearer {}", sign_in(service, name, password).expect(200).json()["token"].as_str().unwrap())
}

/// The status of a request that any role may make.
fn status(service: &Service, authorization: &str) -> u16 {
    service.request("GET", "/api/etl/connectors").anonymous().header("Authorization", authorization).send("").status
}

#[test]
fn an_account_is_one_principal_by_basic_and_by_token_on_every_instance() {
    let (database, first) = start(&[]);
    let second = Service::start(&database, &[]);
    let created = first.post("/auth/signup", login("zoë", SECRET)).expect(201);
    assert_eq!(created.json(), json!({ "username": "zoë", "roles": ["ROLE_USER"] }));
    first.post("/auth/signup", login("twin", SECRET)).expect(201);
    assert_eq!(database.value("SELECT count(DISTINCT password) FROM users WHERE password LIKE '$2b$10$%'"), "2");

    for (name, spelling, password) in [("zoë", "zoë", SECRET), (USER, "MIRA", PASSWORD)] {
        let load = |service, authorization: String| {
            let request = post_as(service, "/api/etl/process", &authorization).key("one-key-for-everyone");
            request.send(r#"[{"id":"a"}]"#).expect(200).header("Idempotency-Replayed") == Some("true")
        };
        assert!(!load(&first, basic(name, password)));
        assert!(load(&first, basic(spelling, password)));
        assert!(load(&second, bearer(&first, spelling, password)));
    }
    assert_eq!(database.value("SELECT count(*) FROM processed_data"), "2");
    assert!(!first.process.stderr().contains(SECRET) && !first.process.stderr().contains(PASSWORD));
}

#[test]
fn strangers_get_one_answer() {
    let (_database, service) = start(&[]);
    let refused = service.request("POST", "/api/etl/process").anonymous().send("[]").expect(401);
    assert!(refused.header("WWW-Authenticate").unwrap().starts_with("Basic"));
    assert_eq!(refused.json().get("errorCode"), None);
    let names = ["nobody", "", "nul\0", "' OR '1'='1", &"n".repeat(51)].map(|name| basic(name, PASSWORD));
    let malformed = ["Basic", "Basic !", "Basic bWlyYQ==", "Digest x", "Bearer valid_token", "Bearer .."];
    for header in names.iter().chain([&basic(USER, "wrong"), &basic(USER, "")]).map(String::as_str).chain(malformed) {
        assert_eq!(post_as(&service, "/api/etl/process", header).send("[]").expect(401).body, refused.body);
    }
    assert_eq!(sign_in(&service, "nobody", "wrong").expect(401).body, sign_in(&service, USER, "wrong").body);

    let from = |site| service.request("POST", "/api/etl/process").header("Sec-Fetch-Site", site).send("[]").status;
    assert_eq!(["cross-site", "same-site", "same-origin"].map(from), [403, 403, 200]);
}

#[test]
fn only_an_administrator_creates_accounts() {
    let (database, service) = start(&[]);
    service.request("POST", "/auth/signup").anonymous().send(login("eve", SECRET)).expect(401);
    service.post("/auth/signup", admin_login("root")).expect(201);
    let root = bearer(&service, "root", SECRET);
    post_as(&service, "/auth/signup", &root).send(login("plain", SECRET)).expect(201);
    post_as(&service, "/auth/signup", &basic("plain", SECRET)).send(login("eve", SECRET)).expect(403);
    post_as(&service, "/api/cdc/stop", &basic("plain", SECRET)).send("").expect(403);
    post_as(&service, "/api/cdc/stop", &root).send("").expect(200);
    assert_eq!(database.value("SELECT string_agg(username, ' ' ORDER BY id) FROM users"), "root plain");
}

#[test]
fn open_sign_up_gives_neither_the_role_nor_the_name_of_an_administrator() {
    let (database, service) = start(&[("AUTH_OPEN_SIGNUP", "true")]);
    let sign_up = |body: String| service.request("POST", "/auth/signup").anonymous().send(body).status;
    assert_eq!(sign_up(admin_login("eve")), 403);
    assert_eq!(["eve", "eve", USER, "Mira"].map(|name| sign_up(login(name, SECRET))), [201, 409, 409, 409]);
    post_as(&service, "/auth/signup", &basic("eve", SECRET)).send(admin_login("eve2")).expect(403);
    assert_eq!(database.value("SELECT string_agg(name, ' ') FROM user_roles JOIN roles ON id = role_id"), "ROLE_USER");

    insert_account(&database, USER, OLDER_HASH);
    assert_eq!([OLDER, PASSWORD].map(|password| status(&service, &basic(USER, password))), [401, 200]);
}

#[test]
fn bad_sign_ups_store_nothing() {
    let (database, service) = start(&[]);
    let mut slow = TcpStream::connect(("127.0.0.1", service.port)).unwrap();
    slow.write_all(b"POST /auth/signin HTTP/1.1\r\nHost: test\r\nContent-Length: 50\r\n\r\n{").unwrap();

    for name in ["", " a", "a:b", "a\nb", "a\0", &"é".repeat(51)] {
        service.post("/auth/signup", login(name, SECRET)).expect(422);
    }
    for password in ["7 chars", "with\0a nul", &"x".repeat(73), &"é".repeat(37)] {
        service.post("/auth/signup", login("a", password)).expect(422);
    }
    service.post("/auth/signup", admin_login("a").replace("ADMIN", "OTHER")).expect(422);
    for body in ["", "{}", r#"{"username":1,"password":2}"#] {
        service.post("/auth/signup", body).expect(400);
    }
    service.post("/auth/signup", login("a", &"x".repeat(4096))).expect(413);
    assert_eq!(database.value("SELECT count(*) FROM users"), "0");

    let (name, password) = ("é".repeat(50), "é".repeat(36));
    service.post("/auth/signup", format!("\u{feff}{}", login(&name, &password))).expect(201);
    sign_in(&service, &name, &password).expect(200);

    let mut answer = [0; 12];
    slow.read_exact(&mut answer).unwrap();
    assert_eq!(&answer, b"HTTP/1.1 408");
}

#[test]
fn existing_hashes_verify_and_no_password_is_cut() {
    let prefixed = format!("{{bcrypt}}{OLDER_HASH}");
    let (database, service) = start(&[("SPRING_SECURITY_USER_PASSWORD", &prefixed)]);
    let endless = OLDER_HASH.replace("$04$", "$31$");
    let accounts =
        [("bare", OLDER_HASH), ("spring", &prefixed), ("cut", CUT_HASH), ("clear", OLDER), ("slow", &endless)];
    for (name, hash) in accounts {
        insert_account(&database, name, hash);
    }
    let check = |name, password: &str| status(&service, &basic(name, password));
    assert_eq!([USER, "bare", "spring", "clear", "slow"].map(|name| check(name, OLDER)), [200, 200, 200, 401, 401]);
    assert_eq!([check(USER, &prefixed), check("bare", &format!("{OLDER}\0{OLDER}"))], [401, 401]);
    assert_eq!([71, 72, 73].map(|length| check("cut", &"x".repeat(length))), [401, 200, 401]);
}

#[test]
fn a_token_needs_its_key_its_algorithm_and_its_time() {
    let (database, service) = start(&[]);
    let token = bearer(&service, USER, PASSWORD);
    let [header, claims, signature] = token["Bearer ".len()..].split('.').collect::<Vec<_>>()[..] else { panic!() };
    let decode = |part| serde_json::from_slice::<Value>(&BASE64.decode(part).unwrap()).unwrap();
    assert_eq!(decode(header), json!({ "alg": "HS256", "typ": "JWT" }));
    let mut longer = decode(claims);
    assert_eq!((&longer["sub"], &longer["exp"]), (&json!(USER), &json!(longer["iat"].as_u64().unwrap() + 3600)));
    longer["exp"] = json!(u32::MAX);
    let (longer, none) = (BASE64.encode(longer.to_string()), BASE64.encode(r#"{"alg":"none"}"#));
    let with = |parts: [&str; 3]| status(&service, &format!("bearer {}", parts.join(".")));
    assert_eq!(with([header, claims, signature]), 200);
    let altered = [[header, &longer, signature], [header, claims, ""], [&none, claims, ""], [&none, claims, signature]];
    assert_eq!(altered.map(with), [401; 4]);

    let new_password = Service::start(&database, &[("SPRING_SECURITY_USER_PASSWORD", "{noop}{another}")]);
    assert_eq!([&token, &basic(USER, "{another}")].map(|header| status(&new_password, header)), [401, 200]);
    let key = "k".repeat(32);
    let new_key = Service::start(&database, &[("AUTH_SIGNING_KEY", &key)]);
    let brief = Service::start(&database, &[("AUTH_SIGNING_KEY", &key), ("AUTH_TOKEN_SECONDS", "1")]);
    assert_eq!([&token, &bearer(&new_key, USER, PASSWORD)].map(|header| status(&brief, header)), [401, 200]);
    let token = bearer(&brief, USER, PASSWORD);
    eventually("the token to expire", || status(&brief, &token) == 401);
}

#[test]
fn changes_to_an_account_reach_clients_that_are_signed_in() {
    let (database, service) = start(&[]);
    let [removed, reborn, changed, demoted, barred] =
        ["removed", "reborn", "changed", "demoted", "barred"].map(|name| {
            service.post("/auth/signup", admin_login(name)).expect(201);
            let ways = [basic(name, SECRET), bearer(&service, name, SECRET)];
            assert_eq!(ways.each_ref().map(|way| status(&service, way)), [200; 2]);
            ways
        });
    let reborn_hash = database.value("SELECT password FROM users WHERE username = 'reborn'");
    database.execute(&format!(
        "DELETE FROM user_roles USING users u, roles r WHERE user_id = u.id AND role_id = r.id
             AND (username IN ('removed', 'reborn', 'barred') OR username = 'demoted' AND name = 'ROLE_ADMIN');
         DELETE FROM users WHERE username IN ('removed', 'reborn');
         UPDATE users SET password = '{OLDER_HASH}' WHERE username = 'changed'"
    ));
    insert_account(&database, "reborn", &reborn_hash);
    assert_eq!(status(&service, &bearer(&service, "changed", OLDER)), 200);

    for way in removed.iter().chain(&changed).chain(&reborn[1..]) {
        eventually("the credentials to stop working", || status(&service, way) == 401);
    }
    for (demoted, barred) in demoted.iter().zip(&barred) {
        eventually("the role to go", || post_as(&service, "/api/cdc/stop", demoted).send("").status == 403);
        assert_eq!(status(&service, demoted), 200);
        eventually("both roles to go", || status(&service, barred) == 403);
    }
    sign_in(&service, "barred", SECRET).expect(403);
}

/// Fails until the limit is reached, which slow hashing may put off.
fn exhaust(mut guess: impl FnMut() -> u16) {
    let statuses: Vec<_> = (0..60).map(|_| guess()).take_while(|&status| status != 429).collect();
    assert!((10..60).contains(&statuses.len()) && statuses.iter().all(|&status| status == 401), "{statuses:?}");
}

/// Whether `attempt` is refused while `guess` keeps the allowance used up. One may slip in as that recovers.
fn is_throttled(guess: impl Fn() -> u16, attempt: impl Fn(u32) -> Reply) -> bool {
    (0..3).any(|round| {
        eventually("the limit", || guess() == 429);
        let reply = attempt(round);
        reply.status == 429 && (1..=6).contains(&reply.header("Retry-After").unwrap().parse::<u32>().unwrap())
    })
}

#[test]
fn guessing_is_limited_without_locking_out_those_signed_in() {
    let (database, service) = start(&[]);
    insert_account(&database, "other", OLDER_HASH);
    // More first requests at once than failures are allowed.
    thread::scope(|scope| (0..32).for_each(|_| drop(scope.spawn(|| service.get("/api/etl/connectors").expect(200)))));
    let token = bearer(&service, USER, PASSWORD);

    let guess = || status(&service, &basic(USER, "wrong"));
    exhaust(guess);
    assert_eq!([&token, &basic(USER, PASSWORD), &basic("other", OLDER)].map(|way| status(&service, way)), [200; 3]);
    assert!(is_throttled(guess, |_| sign_in(&service, USER, PASSWORD)));
    assert!(is_throttled(guess, |round| {
        service.request("GET", "/api/etl/connectors").header("X-Forwarded-For", &format!("192.0.2.{round}")).send("")
    }));
    exhaust(|| sign_in(&service, "nobody", "wrong").status);
}

#[test]
fn an_outage_is_no_wrong_password() {
    let server = Postgres::builder().start();
    let database = server.database();
    let service = Service::start(&database, &[]);
    insert_account(&database, "old", OLDER_HASH);
    let ways = [basic("old", OLDER), bearer(&service, "old", OLDER)];
    server.stop();
    for _ in 0..12 {
        sign_in(&service, "old", OLDER).expect_problem(503, "etl_target_unavailable");
    }
    assert_eq!(ways.each_ref().map(|way| status(&service, way)), [503; 2]);
    assert_eq!(status(&service, &basic(USER, PASSWORD)), 200);
    server.start_again();
    assert_eq!(ways.each_ref().map(|way| status(&service, way)), [200; 2]);
}

fn auth(database: &Database, variables: &[(&str, &str)]) -> mightyetl::Result<Auth> {
    let pool = batches::Database::new(Settings::parse(&database.url()).unwrap());
    Auth::new(&Config::from_iter(variables.iter().copied()), pool)
}

#[test]
fn unsafe_settings_are_refused() {
    let database = Postgres::shared().database();
    for (name, value) in [
        ("AUTH_SIGNING_KEY", "too short"),
        ("AUTH_TOKEN_SECONDS", "86401"),
        ("SPRING_SECURITY_USER_PASSWORD", "{argon2}hash"),
        ("SPRING_SECURITY_USER_PASSWORD", "{bcrypt}no hash"),
    ] {
        let error = auth(&database, &[(name, value)]).err().unwrap().to_string();
        assert!(error.contains(name) && !error.contains(value), "{error}");
    }
}

#[test]
fn without_a_password_there_is_no_administrator() {
    let (_database, service) = start(&[("SPRING_SECURITY_USER_PASSWORD", "")]);
    assert_eq!([basic(USER, ""), basic("user", ""), basic(USER, PASSWORD)].map(|way| status(&service, &way)), [401; 3]);
}

#[test]
fn an_application_guards_its_own_routes_without_connect_info() {
    let database = Postgres::shared().database();
    let auth = auth(&database, &[("SPRING_SECURITY_USER_PASSWORD", PASSWORD)]).unwrap();
    let guarded = auth.guard(Router::new().route("/me", get(async |Admin(admin): Admin| admin.name)));
    let app = guarded.route("/forgotten", get(async |principal: Principal| principal.name));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    runtime.spawn(axum::serve(listener, app).into_future());

    let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent();
    let call = |path: &str, password: &str| {
        let request = agent.get(format!("http://{address}{path}")).header("Authorization", basic("user", password));
        let mut response = request.call().unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    };
    assert_eq!(call("/me", PASSWORD), (200, "user".into()));
    exhaust(|| call("/me", "wrong").0);
    assert_eq!([call("/me", PASSWORD).0, call("/forgotten", PASSWORD).0], [200, 401]);
}

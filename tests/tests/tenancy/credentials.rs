//! Keys, tokens and TLS, as an operator sets them up.

use std::time::Duration;

use axum::{Json, Router, routing::get};
use futures::TryStreamExt;
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp, jwk::Jwk};
use reqwest::Version;
use runlog_sdk::{Client, Code, v1};
use runlog_tests::{TestEnvironment, process::find_in_path, report_skip, with_timeout};
use serde_json::{Value, json};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::tenancy::{Fixture, get_error_reason, start_worker_and_put_agent};

fn run_openssl(environment: &TestEnvironment, args: &str) {
    let mut openssl = std::process::Command::new("openssl");
    let output = openssl.args(args.split(' ')).current_dir(environment.resolve_path("")).output();
    let output = output.expect("openssl is installed");
    assert!(output.status.success(), "openssl {args}: {output:?}");
}

const NEW_KEY_OPTIONS: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

struct Signer(Header, EncodingKey);

impl Signer {
    fn new(id: &str, algorithm: Algorithm) -> Self {
        let environment = TestEnvironment::with_embedded_store();
        let read_der = || std::fs::read(environment.resolve_path("der")).unwrap();
        let key = if algorithm == Algorithm::RS256 {
            run_openssl(&environment, "genrsa -out pem 2048");
            run_openssl(&environment, "rsa -in pem -traditional -outform DER -out der");
            EncodingKey::from_rsa_der(&read_der())
        } else {
            run_openssl(
                &environment,
                "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out pem",
            );
            run_openssl(&environment, "pkcs8 -topk8 -nocrypt -in pem -outform DER -out der");
            EncodingKey::from_ec_der(&read_der())
        };
        Self(Header { kid: Some(id.into()), ..Header::new(algorithm) }, key)
    }

    fn build_jwk(&self) -> Jwk {
        let mut jwk = Jwk::from_encoding_key(&self.1, self.0.alg).unwrap();
        jwk.common.key_id.clone_from(&self.0.kid);
        jwk
    }

    /// Signs a token for the user ann, with `changes` applied to its claims. A null removes a
    /// claim.
    fn sign_token(&self, changes: Value) -> String {
        let exp = get_current_timestamp() + 3_600;
        let mut claims =
            json!({"iss": "idp", "aud": "runlog", "sub": "ann", "tenant": "acme", "exp": exp});
        let map = claims.as_object_mut().unwrap();
        map.extend(changes.as_object().unwrap().clone());
        map.retain(|_, value| !value.is_null());
        jsonwebtoken::encode(&self.0, &claims, &self.1).unwrap()
    }
}

#[tokio::test]
async fn token_is_accepted_only_if_its_issuer_signed_it_for_this_server() {
    if find_in_path("openssl").is_none() {
        return report_skip("tokens", "openssl is not on PATH");
    }
    let (rsa_signer, ec_signer) =
        (Signer::new("r", Algorithm::RS256), Signer::new("e", Algorithm::ES256));
    let hmac_signer = Signer(
        Header { kid: Some("s".into()), ..Header::new(Algorithm::HS256) },
        EncodingKey::from_secret(&[7; 32]).unwrap(),
    );
    let keys = json!({"keys": [{"kty": "new"}, rsa_signer.build_jwk(), ec_signer.build_jwk(), hmac_signer.build_jwk()]});
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().route("/", get(Json(keys)))).into_future());
    let scopes = ["run", "read", "define", "chat"];
    let jwt = json!({"jwks_url": url, "issuer": "idp", "audience": "runlog", "scopes": scopes});
    let fixture = Fixture::new(json!({"auth": {"jwt": jwt}})).await;
    let _worker = start_worker_and_put_agent(&fixture.create_client("acme")).await;

    let run = fixture
        .create_client(&rsa_signer.sign_token(json!({})))
        .start("pseudo")
        .id("r")
        .task("[]")
        .await
        .unwrap();
    assert_eq!(run.state().await.unwrap().user, "ann");
    let read_run = async |token: String| fixture.create_client(&token).run("r").state().await;
    read_run(ec_signer.sign_token(json!({"scope": "openid read", "aud": ["other", "runlog"]})))
        .await
        .unwrap();
    read_run(ec_signer.sign_token(json!({"sub": "ci", "scope": ["read", "define"]})))
        .await
        .unwrap();
    assert_eq!(
        get_error_reason(read_run(ec_signer.sign_token(json!({"scope": "run"}))).await),
        "DENIED"
    );
    let chat_client = fixture.create_client(&ec_signer.sign_token(json!({"scope": "chat"})));
    assert_eq!(get_error_reason(chat_client.run("r").state().await), "DENIED");
    let caller =
        chat_client.engine().get_caller(v1::GetCallerRequest {}).await.unwrap().into_inner();
    assert_eq!((&*caller.user, caller.scopes), ("ann", vec!["chat".to_owned()]));
    for read_only_claims in [
        json!({"scp": "read"}),
        json!({"scp": ["read"]}),
        json!({"scp": "read", "scope": "run read"}),
    ] {
        let client = fixture.create_client(&ec_signer.sign_token(read_only_claims));
        client.run("r").state().await.unwrap();
        assert_eq!(get_error_reason(client.start("pseudo").task("[]").await), "DENIED");
    }
    for other_claims in
        [json!({"sub": "bob", "scope": "read admin delegate"}), json!({"tenant": "globex"})]
    {
        assert_eq!(
            get_error_reason(read_run(ec_signer.sign_token(other_claims)).await),
            "NOT_FOUND"
        );
    }
    let now = get_current_timestamp();
    let invalid_cases = json!([
        {"exp": now - 100}, {"nbf": now + 3_000}, {"iss": "x"}, {"aud": "x"}, {"tenant": "*"}, {"sub": ""},
        {"exp": null}, {"iss": null}, {"aud": null}, {"tenant": null}, {"sub": null},
    ]);
    let untrusted_signers = [
        Signer::new("e", Algorithm::ES256),
        Signer::new("unknown", Algorithm::ES256),
        Signer(Header { kid: Some("r".into()), ..hmac_signer.0.clone() }, hmac_signer.1.clone()),
        hmac_signer,
    ];
    let invalid_cases = invalid_cases
        .as_array()
        .unwrap()
        .iter()
        .map(|changes| ec_signer.sign_token(changes.clone()));
    for (index, token) in invalid_cases
        .chain(untrusted_signers.iter().map(|signer| signer.sign_token(json!({}))))
        .enumerate()
    {
        assert_eq!(get_error_reason(read_run(token).await), "UNAUTHENTICATED", "token {index}");
    }

    // The token is within the expiry leeway, and is about to exceed it.
    let expiring_client =
        fixture.create_client(&ec_signer.sign_token(json!({"exp": get_current_timestamp() - 25})));
    let next_event = async { expiring_client.subscribe(["none"]).await?.try_next().await };
    assert_eq!(
        get_error_reason(with_timeout("the token to expire", next_event).await),
        "UNAUTHENTICATED"
    );
}

#[tokio::test]
async fn a_key_from_the_command_line_works_over_tls() {
    if find_in_path("openssl").is_none() {
        return report_skip("TLS", "openssl is not on PATH");
    }
    let environment = TestEnvironment::with_embedded_store();
    run_openssl(
        &environment,
        &format!("req -x509 {NEW_KEY_OPTIONS} -keyout ca.key -out ca.pem -subj /CN=ca"),
    );
    run_openssl(
        &environment,
        &format!("req {NEW_KEY_OPTIONS} -keyout key.pem -out request -subj /CN=runlog"),
    );
    environment.write_file("names", "subjectAltName=IP:127.0.0.1");
    run_openssl(
        &environment,
        "x509 -req -in request -CA ca.pem -CAkey ca.key -set_serial 1 -extfile names -out cert.pem",
    );
    let key_output = environment.run_command(&["key", "web", "--tenant", "acme"]).await;
    let [key, stderr] =
        [key_output.stdout, key_output.stderr].map(|text| String::from_utf8(text).unwrap());
    let (key, entry) = (key.trim(), stderr.split_once('\n').unwrap().1);
    assert!(!entry.contains(key));
    environment.write_file("runlog.yaml", format!("{entry}tls: {{cert: cert.pem, key: key.pem}}"));
    let server = environment.start_server().await;
    let url = server.url.replace("http", "https");

    environment
        .get_stdout(&["runs", "--server", &url, "--ca-cert", "ca.pem", "--token", key])
        .await;
    let ca_certificate = std::fs::read(environment.resolve_path("ca.pem")).unwrap();
    let client = Client::connect_trusting([&url], &ca_certificate).unwrap();
    assert_eq!(get_error_reason(client.run("r").state().await), "UNAUTHENTICATED");
    assert_eq!(get_error_reason(client.with_token(key).run("r").state().await), "NOT_FOUND");
    for version in [Version::HTTP_11, Version::HTTP_2] {
        let ca_certificate = reqwest::Certificate::from_pem(&ca_certificate).unwrap();
        let builder = reqwest::Client::builder().no_proxy().tls_certs_only([ca_certificate]);
        let builder = if version == Version::HTTP_11 { builder.http1_only() } else { builder };
        let request = builder.build().unwrap().post(format!("{url}/v1/GetCaller")).bearer_auth(key);
        let response = request.header("origin", &url).json(&json!({})).send().await.unwrap();
        assert_eq!(response.version(), version);
        assert_eq!(response.json::<Value>().await.unwrap()["subject"], "web");
    }
    run_openssl(
        &environment,
        &format!("req -x509 {NEW_KEY_OPTIONS} -keyout other.key -out other.pem -subj /CN=ca"),
    );
    let other_ca_certificate = std::fs::read(environment.resolve_path("other.pem")).unwrap();
    for client in
        [Client::connect(&server.url), Client::connect_trusting([&url], &other_ca_certificate)]
    {
        let client = client.unwrap().with_token(key).with_patience(Duration::ZERO);
        assert_eq!(client.run("r").state().await.unwrap_err().code(), Code::Unavailable);
    }
    // A command with read access to the data directory needs no key.
    environment.get_stdout(&["verify"]).await;
}

#[tokio::test]
async fn health_needs_no_credential() {
    let fixture = Fixture::new(json!({})).await;
    let endpoint = tonic::transport::Endpoint::from_shared(fixture.server.url.clone()).unwrap();
    let mut health = HealthClient::new(endpoint.connect().await.unwrap());
    health.check(HealthCheckRequest::default()).await.unwrap();
}

#[tokio::test]
async fn server_does_not_start_with_invalid_security_settings() {
    let environment = TestEnvironment::with_embedded_store();
    let build_key_config =
        |fields| format!("auth: {{keys: {{k: {{sha256: {}, {fields}}}}}}}", "a".repeat(64));
    let build_jwt_config = |fields| format!("auth: {{jwt: {{issuer: i, audience: a, {fields}}}}}");
    for (config, cause) in [
        ("auth:".into(), "give `keys` or `jwt`"),
        ("auth: {keys: {k: {sha256: rlk_abc, tenant: t}}}".into(), "not the key"),
        (build_key_config("tenant: '*'"), "`delegate`"),
        (build_key_config("tenant: t, scopes: [pool]"), "`pool`"),
        (build_key_config("tenant: t, user: u, scopes: [admin]"), "a user's key"),
        (build_jwt_config("jwks_file: none.json"), "none.json"),
        ("tls: {cert: none.pem, key: none.pem}".into(), "none.pem"),
        ("tls: {cert: runlog.yaml, key: runlog.yaml}".into(), "tls"),
        ("mcp: {m: {command: [cat], tenants: [t]}}".into(), "`only`"),
    ] {
        environment.write_file("runlog.yaml", &config);
        let output = environment.run_command(&["serve", "--listen", "127.0.0.1:0"]).await;
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && stderr.contains(cause), "{config}: {stderr}");
    }
    let parse_result = runlog_config::Config::parse(
        &build_jwt_config("jwks_url: 'http://idp.invalid/'"),
        &environment.resolve_path(""),
    );
    assert!(format!("{:#}", parse_result.unwrap_err()).contains("https://"));
}

#[tokio::test]
async fn a_reload_revokes_keys_with_their_streams_and_renews_the_certificate() {
    if find_in_path("openssl").is_none() {
        return report_skip("TLS", "openssl is not on PATH");
    }
    let environment = TestEnvironment::create();
    let create_certificate = || {
        let extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
        run_openssl(
            &environment,
            &format!(
                "req -x509 {NEW_KEY_OPTIONS} -keyout key.pem -out cert.pem -subj /CN=a {extensions}"
            ),
        );
        std::fs::read(environment.resolve_path("cert.pem")).unwrap()
    };
    let write_config = |key_names: [&str; 2]| {
        let keys = key_names.map(|name| super::build_key_entry(name, "acme", "", "read"));
        let (keys, tls) =
            (serde_json::Map::from_iter(keys), json!({"cert": "cert.pem", "key": "key.pem"}));
        environment
            .write_file("runlog.yaml", json!({"auth": {"keys": keys}, "tls": tls}).to_string());
    };
    let old_certificate = create_certificate();
    write_config(["kept", "revoked"]);
    let server = environment.start_server().await;
    let connect = |certificate: &[u8]| {
        Client::connect_trusting([server.url.replace("http", "https")], certificate).unwrap()
    };
    let subscribe = async |client: Client| {
        let request =
            runlog_sdk::v1::SubscribeRequest { types: vec!["my.*".into()], ..Default::default() };
        client.engine().subscribe(request).await.unwrap().into_inner()
    };
    let old_client = connect(&old_certificate);
    let mut revoked_stream = subscribe(old_client.with_token("revoked")).await;

    write_config(["kept", "added"]);
    environment.write_file("key.pem", "truncated");
    assert!(server.reload().await.contains("refused"));
    assert_eq!(
        get_error_reason(old_client.with_token("added").run("r").state().await),
        "UNAUTHENTICATED"
    );

    let new_certificate = create_certificate();
    assert!(server.reload().await.contains("reloaded"));
    let wait_for_error = async { while revoked_stream.message().await.is_ok() {} };
    runlog_tests::with_timeout("the stream to fail", wait_for_error).await;
    for client in [old_client, connect(&new_certificate)] {
        for (key, expected_reason) in
            [("kept", "NOT_FOUND"), ("added", "NOT_FOUND"), ("revoked", "UNAUTHENTICATED")]
        {
            assert_eq!(
                get_error_reason(client.with_token(key).run("r").state().await),
                expected_reason
            );
        }
    }
}

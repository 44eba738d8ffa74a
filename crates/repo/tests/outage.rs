//! A store that is away for a while.

mod long_tail {
    use std::sync::OnceLock;
    use std::time::{Duration, Instant};

    use axum::http::StatusCode;
    use holdfast_api::backup::repository::RepositorySpec;
    use holdfast_repo::store::{self, KeySource, Keys, Patience};
    use serde_json::json;

    #[tokio::test]
    async fn a_request_outlasts_15_seconds_of_server_errors() {
        holdfast_net::install_crypto();
        static FIRST: OnceLock<Instant> = OnceLock::new();
        let answer = async || match FIRST.get_or_init(Instant::now).elapsed() {
            away if away < Duration::from_secs(15) => Err(StatusCode::SERVICE_UNAVAILABLE),
            _ => Ok([("etag", "1")]),
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());

        let s3 = json!({"bucket": "b", "endpoint": endpoint, "pathStyle": true, "credentials": {"secret": "s"}});
        let spec: RepositorySpec = serde_json::from_value(json!({"s3": s3})).unwrap();
        let values =
            ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|name| (name.into(), "x".into()));
        let keys = Keys { source: KeySource::Shell, values: values.into() };
        let store = store::open(spec.cloud().unwrap(), &keys, None, Patience::Long).unwrap();
        store.put("object", "content".into()).await.unwrap();
    }
}

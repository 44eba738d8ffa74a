//! A page of Prometheus metrics, made afresh for each request.

use std::sync::atomic::AtomicU64;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Metric, Registry};

/// Values are written as they are, so they may be Kubernetes' names but no free text.
pub type Labels = Vec<(&'static str, String)>;

pub struct Page(Registry);

impl Page {
    /// Every metric gets these labels.
    pub fn new(labels: Labels) -> Self {
        let labels = labels.into_iter().map(|(name, value)| (name.into(), value.into()));
        Page(Registry::with_prefix_and_labels("holdfast", labels))
    }

    pub fn add(&mut self, name: &str, help: &str, metric: impl Metric) {
        self.0.register(name, help, metric);
    }

    /// One that is not known is left out.
    pub fn gauge(&mut self, name: &str, help: &str, value: Option<f64>) {
        if let Some(value) = value {
            let gauge = Gauge::<f64, AtomicU64>::default();
            gauge.set(value);
            self.add(name, help, gauge);
        }
    }

    pub fn gauges(&mut self, name: &str, help: &str, all: impl Iterator<Item = (Labels, i64)>) {
        let family = Family::<Labels, Gauge>::default();
        for (labels, value) in all {
            family.get_or_create(&labels).set(value);
        }
        self.add(name, help, family);
    }
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        const FORMAT: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
        let mut text = String::new();
        match encode(&mut text, &self.0) {
            Ok(()) => ([(header::CONTENT_TYPE, FORMAT)], text).into_response(),
            Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        }
    }
}

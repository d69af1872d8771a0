//! One running container: joining its main process, and what it uses.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use octo_core::operator::{InstanceRef, Io, Streams, Usage};
use octo_core::text::dns_label;
use octo_core::{Error, Result};
use serde_json::Value;

use crate::api::{FOREIGN, unless};
use crate::exec::{converse, pods, streams};
use crate::manifest::quota::quantity;
use crate::operator::Cluster;
use crate::status::pod_name;

/// How long the last input gets to reach the cluster, and the cluster to record an end.
const GRACE: Duration = Duration::from_millis(200);
const LOOKS_FOR_AN_END: u32 = 25;

impl Cluster {
    async fn pod_of(&self, instance: &InstanceRef) -> Result<Pod> {
        let name = pod_name(&instance.id);
        self.api.get::<Pod>(name).await?.ok_or_else(|| Error::not_found(format!("the pod {name} is gone")))
    }

    pub async fn streams_of(&self, instance: &InstanceRef) -> Result<Streams> {
        let containers = self.pod_of(instance).await?.spec.unwrap_or_default().containers;
        let own = containers.into_iter().find(|it| it.name == dns_label(&instance.unit.service)).unwrap_or_default();
        let mut streams = Streams::default();
        streams.has_terminal = own.tty == Some(true);
        streams.has_input = own.stdin == Some(true);
        Ok(streams)
    }

    pub async fn attach_to(
        &self,
        instance: &InstanceRef,
        mut io: Io,
        detach_keys: Option<&str>,
    ) -> Result<Option<i32>> {
        let pod = pod_name(&instance.id);
        let container = dns_label(&instance.unit.service);
        let status_in = |pod: Pod| pod.status?.container_statuses?.into_iter().find(|it| it.name == container);
        let restarts = status_in(self.pod_of(instance).await?).map(|status| status.restart_count);
        let detached = io.until_detached(detach_keys)?;
        let process = self.api.within_deadline(pods(&self.api).await?.attach(pod, &streams(&container, &io))).await?;
        tokio::select! {
            _ = converse(process, &mut io) => {}
            () = async { detached.await; tokio::time::sleep(GRACE).await } => return Ok(None),
        }
        for _ in 0..LOOKS_FOR_AN_END {
            let status = status_in(self.pod_of(instance).await?).unwrap_or_default();
            let runs_on =
                Some(status.restart_count) == restarts && status.state.as_ref().is_some_and(|it| it.running.is_some());
            let mut ends = [status.state, status.last_state].into_iter().filter_map(|state| state?.terminated);
            if let Some(end) = ends.next().filter(|_| !runs_on) {
                return Ok(Some(end.exit_code));
            }
            tokio::time::sleep(GRACE).await;
        }
        Err(Error::unavailable(format!("the connection to the pod {pod} was lost")))
    }

    /// From the cluster's metrics API, which has a pod only some time after its start.
    pub async fn measure(&self, instance: &InstanceRef) -> Result<Usage> {
        let kind = &ApiResource::from_gvk_with_plural(
            &GroupVersionKind::gvk("metrics.k8s.io", "v1beta1", "PodMetrics"),
            "pods",
        );
        let name = pod_name(&instance.id);
        let list = |client| async move {
            let only_it = kube::api::ListParams::default().fields(&format!("metadata.name={name}"));
            kube::Api::<DynamicObject>::namespaced_with(client, &self.scope.namespace, kind).list(&only_it).await
        };
        // The server answers for an API that it doesn't have in plain text, as a proxy would.
        let listed = unless(&[403, 404, FOREIGN], self.api.call_once(list).await)?;
        let listed = listed
            .ok_or_else(|| Error::unsupported("the cluster has no metrics API, or this account may not read it"))?;
        let usage = listed.items.first().and_then(|metrics| usage(&metrics.data, &dns_label(&instance.unit.service)));
        usage.ok_or_else(|| Error::not_found(format!("the cluster has no metrics of {name} yet")))
    }
}

fn usage(metrics: &Value, container: &str) -> Option<Usage> {
    let own = metrics["containers"].as_array()?.iter().find(|it| it["name"] == container)?;
    let mut usage = Usage::default();
    usage.cpu_percent = quantity(own["usage"]["cpu"].as_str()?)? * 100.0;
    usage.memory = quantity(own["usage"]["memory"].as_str()?)? as u64;
    Some(usage)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metrics_come_in_nanocores_and_kibibytes() {
        let metrics = serde_json::json!({"containers": [
            {"name": "proxy", "usage": {"cpu": "0", "memory": "1Ki"}},
            {"name": "web", "usage": {"cpu": "250000000n", "memory": "2048Ki"}},
        ]});
        let usage = usage(&metrics, "web").unwrap();
        assert_eq!((usage.cpu_percent.round(), usage.memory), (25.0, 2 << 20));
    }
}

# Prometheus rules for standing probes. Set the latency to suit the fabric.
groups:
  - name: krpingd
    rules:
      - alert: RDMAProbeDown
        expr: krpingd_session_up == 0
        for: 1m
      - alert: RDMAProbeFailed
        expr: increase(krpingd_session_failures_total[10m]) > 0
      - alert: RDMAProbeSlow
        expr: histogram_quantile(0.99, rate(krpingd_session_latency_seconds_bucket[10m])) > 0.005
        for: 10m
      - alert: RoCEPacketLoss
        expr: rate(krpingd_session_retransmitted_total[10m]) > 0
        for: 10m

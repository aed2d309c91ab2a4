# Prometheus rules for krpingd. In those of the mesh, the label "peer" is the host at fault, and a watcher is a node that probes it.
groups:
  - name: krpingd-mesh
    interval: 15s
    rules:
      # Each watcher has one vote, and fails a peer if any of its ports does. A port that reaches none of several peers has no say.
      - record: peer:krpingd_mesh_up:votes
        expr: |
          avg by (peer) (min by (instance, peer) (
            krpingd_mesh_up unless on (instance, device)
              (max by (instance, device) (krpingd_mesh_up) == 0 and count by (instance, device) (krpingd_mesh_up) > 1)
          ))
      # The probes of the peers that are not voted down. If most of a port's fail, the fault is its own.
      - record: probe:krpingd_mesh_up:of_sound_peers
        expr: krpingd_mesh_up unless on (peer) peer:krpingd_mesh_up:votes < 0.5
      - alert: RDMAHostUnreachable
        expr: |
          peer:krpingd_mesh_up:votes < 0.5
          or count by (peer) (
            krpingd_mesh_self_info and on (peer) krpingd_mesh_up and on (instance) (
              avg by (instance, device) (probe:krpingd_mesh_up:of_sound_peers) < 0.5
              and count by (instance, device) (probe:krpingd_mesh_up:of_sound_peers) > 1
            )
          )
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: 'RDMA fails between {{ $labels.peer }} and most of its peers. Run "krpingd doctor --listen" there, and "krpingd doctor {{ $labels.peer }}" on another node.'

      # Only roce0 counts a probe's retransmits. On the other devices a lost packet shows as an answer that took a timeout.
      - alert: RDMAHostLosesPackets
        expr: |
          count by (peer) (
            increase(krpingd_mesh_retransmits_total[10m]) >= 2
            or increase(krpingd_mesh_latency_seconds_count[10m]) - ignoring (le) increase(krpingd_mesh_latency_seconds_bucket{le="0.1"}[10m]) >= 3
          ) > count by (peer) (krpingd_mesh_up) / 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Most watchers of {{ $labels.peer }} lose packets. Run "krpingd doctor --listen" there, and "krpingd doctor {{ $labels.peer }}" on another node.'

      - alert: RDMAHostSlow
        expr: |
          histogram_quantile(0.5, sum by (peer, le) (rate(krpingd_mesh_latency_seconds_bucket[5m])))
            > 2 * scalar(histogram_quantile(0.5, sum by (le) (rate(krpingd_mesh_latency_seconds_bucket[5m]))))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The round trip to {{ $labels.peer }} is over twice that of the fleet. Run "krpingd doctor" there.'

      - alert: RDMAMeshHasNoNIC
        expr: (krpingd_mesh_device_ok == 0) * on (instance) group_left (peer) krpingd_mesh_self_info
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.peer }} has no RDMA port that the mesh can use, and probes nothing. Run "krpingd doctor" there.'

      - alert: RDMAPortDown
        expr: (krpingd_mesh_port_up == 0) * on (instance) group_left (peer) krpingd_mesh_self_info
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.device }} ({{ $labels.interface }}) of {{ $labels.peer }} is down. Run "krpingd doctor" there.'

      # These are the link's own. The counters of retries also rise for a peer's fault.
      - alert: RDMAPortErrors
        expr: |
          (increase(krpingd_mesh_port_errors_total{counter=~"symbol_error|port_rcv_errors|link_error_recovery|link_downed|local_link_integrity_errors"}[10m]) > 0)
            * on (instance) group_left (peer) krpingd_mesh_self_info
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.counter }} of {{ $labels.device }} on {{ $labels.peer }} is rising. Run "krpingd doctor" there.'

      # A node that the others no longer list has left, and is not missed, unless no daemon is left to list any.
      - alert: RDMADaemonDown
        expr: |
          (up == 0) * on (job, instance) group_left (peer) topk by (job, instance) (1,
            last_over_time(krpingd_mesh_self_info[1d]) and on (peer) krpingd_mesh_up
            or last_over_time(krpingd_mesh_self_info[1d]) unless on (job) krpingd_mesh_up
          )
          or (up == 0 and on (job, instance) last_over_time(krpingd_build_info[1d]) unless on (job, instance) last_over_time(krpingd_mesh_self_info[1d]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: 'The krpingd at {{ $labels.instance }} cannot be scraped. Run "systemctl status krpingd" and "krpingd doctor" there.'

      - alert: RDMAMeshListStale
        expr: count(krpingd_mesh_source_ok == 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The list of hosts cannot be read on {{ $value }} nodes, which keep the last good one. "krpingd status" there says why.'

  # For the probes of a start file. Set the latency to suit the fabric.
  - name: krpingd
    rules:
      - alert: RDMAProbeDown
        expr: krpingd_session_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.name }} on {{ $labels.instance }} is down. "krpingd status" there has its address, for "krpingd doctor ADDR".'
      - alert: RDMAProbeFailed
        expr: increase(krpingd_session_failures_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.name }} on {{ $labels.instance }} has failed. "krpingd status" there has its address, for "krpingd doctor ADDR".'
      - alert: RDMAProbeSlow
        expr: histogram_quantile(0.99, rate(krpingd_session_latency_seconds_bucket[10m])) > 0.005
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.name }} on {{ $labels.instance }} is slow. Run "krpingd doctor" at both its ends.'
      - alert: RoCEPacketLoss
        expr: rate(krpingd_session_retransmitted_total[10m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.name }} on {{ $labels.instance }} loses packets. "krpingd status" there has its address, for "krpingd doctor ADDR".'

# Prometheus rules for krpingd. A watcher is a node that probes a host. The alerts of the mesh have these labels:
#   host     the name of the host at fault
#   peer     that host as the list has it
#   device   that host's port, and "address" is the port's address
# The cause is an annotation. As a label, it would start the alert's time again whenever it changed.
groups:
  - name: krpingd-mesh
    interval: 15s
    rules:
      # The first rules attach names to the probes. Each has a fallback for a daemon of an earlier release.
      - record: node:krpingd_mesh:info
        expr: krpingd_mesh_host_info or on (instance) label_replace(krpingd_mesh_self_info, "host", "$1", "peer", "(.*)")
      - record: probe:krpingd_mesh:info
        expr: |
          (
            krpingd_mesh_probe_info or on (instance, peer, device)
              label_join(label_join(label_join(krpingd_mesh_up * 0 + 1, "address", "", "peer"), "doctor", "", "peer"), "rail", "", "device")
          ) * on (instance) group_left (watcher) label_join(node:krpingd_mesh:info, "watcher", "", "host")
      - record: port:krpingd_mesh:info
        expr: |
          (
            krpingd_mesh_port_info or on (instance)
              label_join(group by (instance, device) (krpingd_mesh_up) * on (instance) group_left (peer) node:krpingd_mesh:info,
                "address", "", "peer")
          ) * on (instance) group_left (host) node:krpingd_mesh:info
      # A port's own word for its name is preferred. If its daemon is gone, a watcher that has learned the name is next.
      - record: port:krpingd_mesh:name
        expr: |
          topk by (peer, address) (1,
            group by (peer, address, host, device) (port:krpingd_mesh:info)
            or on (peer, address) label_join(
              group by (peer, address, host, peer_device) (probe:krpingd_mesh:info{peer_device!=""}), "device", "", "peer_device"
            )
            or on (peer, address) group by (peer, address) (probe:krpingd_mesh:info)
              * on (peer) group_left (host) topk by (peer) (1, last_over_time(node:krpingd_mesh:info[1d]))
            or on (peer, address) label_join(group by (peer, address) (probe:krpingd_mesh:info), "host", "", "peer")
          )
      - record: probe:krpingd_mesh_up:named
        expr: krpingd_mesh_up * on (instance, peer, device) group_left (address) probe:krpingd_mesh:info

      # Each watcher has one vote for each port of a peer. A port that reaches none of several peers has no vote.
      - record: port:krpingd_mesh_up:votes
        expr: |
          avg by (peer, address) (max by (instance, peer, address) (
            probe:krpingd_mesh_up:named unless on (instance, device)
              (max by (instance, device) (krpingd_mesh_up) == 0 and count by (instance, device) (krpingd_mesh_up) > 1)
          ))
      # These are the probes that show whether the watcher's own port works. They leave out the ports that are voted down.
      # They also leave out a working port's probe of an address that only another port reaches, since that address is on another rail.
      - record: probe:krpingd_mesh_up:of_healthy_ports
        expr: |
          probe:krpingd_mesh_up:named unless on (peer, address) port:krpingd_mesh_up:votes < 0.5
          unless (
            probe:krpingd_mesh_up:named == 0
            and on (instance, peer, address) probe:krpingd_mesh_up:named == 1
            and on (instance, device) krpingd_mesh_up == 1
          )
      # A port's witness is the watcher on which the doctor is to be run. A watcher whose probe fails is preferred, if its own port works.
      - record: port:krpingd_mesh:witness
        expr: |
          group by (peer, address, watcher, doctor, cause) (topk by (peer, address) (1,
            probe:krpingd_mesh:info * on (instance, peer, device) group_left () (
              (2 - krpingd_mesh_up) * on (instance, device) group_left () (0.1 + avg by (instance, device) (krpingd_mesh_up))
            )
          ))

      # Only roce0 counts a probe's retransmits. On the other devices a lost packet shows as an answer that took a timeout.
      # The retransmits must have come at two different times, so that one short outage does not count as loss.
      - record: probe:krpingd_mesh:lossy
        expr: |
          probe:krpingd_mesh:info and on (instance, peer, device) (
            changes(krpingd_mesh_retransmits_total[10m]) - resets(krpingd_mesh_retransmits_total[10m]) >= 2
            or increase(krpingd_mesh_latency_seconds_count[10m])
              - ignoring (le) increase(krpingd_mesh_latency_seconds_bucket{le="0.1"}[10m]) >= 3
          )
      - record: probe:krpingd_mesh:with_dead_flows
        expr: probe:krpingd_mesh:info and on (instance, peer, device) increase(krpingd_mesh_dead_flows_total[10m]) > 0
      # A probe has trouble if it is down, loses packets, or has met a dead flow. The value is 1 or 0.
      - record: probe:krpingd_mesh:troubled
        expr: |
          group by (instance, peer, device, address) (
            probe:krpingd_mesh:lossy
            or probe:krpingd_mesh:with_dead_flows
            or probe:krpingd_mesh_up:named == 0 unless on (instance, peer, address) probe:krpingd_mesh_up:named == 1
          ) or 0 * group by (instance, peer, device, address) (probe:krpingd_mesh_up:named == 1)
      # A fault between the switches spares the hosts of the same leaf. So a port is surely at fault only if every probe has trouble,
      # of those to the port or of those from it. Some probe of its rail must also be free of trouble, or else the switch is suspect.
      - record: port:krpingd_mesh:always_troubled
        expr: |
          (
            min by (peer, address) (probe:krpingd_mesh:troubled) == 1
            or group by (peer, address) (port:krpingd_mesh:info and on (instance, device) (
              min by (instance, device) (probe:krpingd_mesh:troubled) == 1 and count by (instance, device) (probe:krpingd_mesh:troubled) > 1
            ))
          ) and on (peer, address) (
            probe:krpingd_mesh:info and on (rail) (probe:krpingd_mesh:info and on (instance, peer, device) probe:krpingd_mesh:troubled == 0)
          )
      - record: probe:krpingd_mesh:unexplained
        expr: |
          probe:krpingd_mesh:troubled == 1
          unless on (peer, address) port:krpingd_mesh:always_troubled
          unless on (instance, device) (port:krpingd_mesh:info and on (peer, address) port:krpingd_mesh:always_troubled)
      - record: node:krpingd_mesh_unexplained:count
        expr: |
          sum by (peer) (
            count by (peer) (probe:krpingd_mesh:unexplained)
            or count by (instance) (probe:krpingd_mesh:unexplained) * on (instance) group_left (peer) node:krpingd_mesh:info
          )
      # The fabric is at fault if at least three troubled probes are left without the host that has the most.
      - record: fabric:krpingd_mesh:fault
        expr: count(probe:krpingd_mesh:unexplained) >= max(node:krpingd_mesh_unexplained:count) + 3
      - record: port:krpingd_mesh:accused
        expr: |
          port:krpingd_mesh:name unless on (peer, address) (
            port:krpingd_mesh:name unless on (peer, address) port:krpingd_mesh:always_troubled and on () fabric:krpingd_mesh:fault
          )
      - alert: RDMAFabricFault
        expr: fabric:krpingd_mesh:fault
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value }} probes fail, lose packets or meet dead flows, and no one host explains them. Suspect a switch, or a link
            between switches. To find it, run "krpingd fabric
            {{ with query "probe:krpingd_mesh:info and on (instance, peer, device) probe:krpingd_mesh:unexplained" -}}
            {{ first . | label "doctor" | reReplaceAll " ?[^ ]*$" "" }}{{ end }} --hosts
            {{ range $i, $node := query "topk(64, max by (host) (node:krpingd_mesh_unexplained:count * on (peer) group_right node:krpingd_mesh:info))"
            | sortByLabel "host" }}{{ if $i }},{{ end }}{{ $node.Labels.host }}{{ end }}".

      - alert: RDMAHostUnreachable
        expr: |
          (
            port:krpingd_mesh_up:votes < 0.5
            or count by (peer, address) (
              port:krpingd_mesh:info and on (peer) krpingd_mesh_up and on (instance, device) (
                avg by (instance, device) (probe:krpingd_mesh_up:of_healthy_ports) < 0.5
                and count by (instance, device) (probe:krpingd_mesh_up:of_healthy_ports) > 1
              )
            )
          ) * on (peer, address) group_left (host, device) port:krpingd_mesh:accused
        for: 30s
        labels: {severity: critical}
        annotations:
          cause: >-
            {{ range printf "port:krpingd_mesh:witness{peer=%q,address=%q}" $labels.peer $labels.address | query }}
            {{- .Labels.cause }}{{ end }}
          summary: >-
            RDMA fails between {{ $labels.host }}{{ with $labels.device }} ({{ . }}){{ end }} and most of its peers.
            {{ range printf "port:krpingd_mesh:witness{peer=%q,address=%q}" $labels.peer $labels.address | query }}
            {{- with .Labels.cause }}The cause is {{ . }}. {{ end -}}
            Run "krpingd doctor --listen" on {{ $labels.host }}, and
            "krpingd doctor {{ .Labels.doctor }}" on {{ .Labels.watcher }}.
            {{- else }} Run "krpingd doctor" there.{{ end }}

      # A further class counts only where the first class works. It has few watchers, so all of them must fail.
      - record: probe:krpingd_mesh_class_up:named
        expr: |
          (krpingd_mesh_class_up and on (instance, peer, device) krpingd_mesh_up == 1)
            * on (instance, peer, device, class) group_left (address, optional, doctor, cause) krpingd_mesh_class_info
            * on (instance) group_left (watcher) label_join(node:krpingd_mesh:info, "watcher", "", "host")
      - alert: RDMAClassUnreachable
        expr: |
          (
            max by (peer, address, class, optional) (probe:krpingd_mesh_class_up:named) == 0
            unless on (peer, address, class) probe:krpingd_mesh_class_up:named == 1
          ) * on (peer, address) group_left (host, device) port:krpingd_mesh:name
        for: 1m
        labels: {severity: '{{ if eq $labels.optional "true" }}warning{{ else }}critical{{ end }}'}
        annotations:
          cause: >-
            {{ with printf "probe:krpingd_mesh_class_up:named{peer=%q,address=%q,class=%q}" $labels.peer $labels.address $labels.class
            | query }}{{ . | first | label "cause" }}{{ end }}
          summary: >-
            RDMA to {{ $labels.host }}{{ with $labels.device }} ({{ . }}){{ end }} fails in the class {{ $labels.class }}.
            {{ with printf "probe:krpingd_mesh_class_up:named{peer=%q,address=%q,class=%q}" $labels.peer $labels.address $labels.class
            | query }}{{ with first . }}{{ with .Labels.cause }}The cause is {{ . }}. {{ end -}}
            Run "krpingd doctor --listen" on {{ $labels.host }}, and
            "krpingd doctor {{ .Labels.doctor }}" on {{ .Labels.watcher }}.{{ end }}{{ end }}

      - alert: RDMAHostLosesPackets
        expr: |
          (count by (peer, address) (probe:krpingd_mesh:lossy) > count by (peer, address) (probe:krpingd_mesh:info) / 2)
            * on (peer, address) group_left (host, device) port:krpingd_mesh:accused
        for: 5m
        labels: {severity: warning}
        annotations:
          cause: loss
          summary: >-
            Most watchers of {{ $labels.host }}{{ with $labels.device }} ({{ . }}){{ end }} lose packets.
            {{ range printf "port:krpingd_mesh:witness{peer=%q,address=%q}" $labels.peer $labels.address | query -}}
            Run "krpingd doctor --listen" on {{ $labels.host }}, and
            "krpingd doctor {{ .Labels.doctor }}" on {{ .Labels.watcher }}.
            {{- else }} Run "krpingd doctor" there.{{ end }}

      # A port's standing probes can stay up while its new connections fail. Its partners share each failure with it,
      # so only the port that has the most such probes is named, and any port that has trouble with all its partners.
      - record: port:krpingd_mesh_with_dead_flows:count
        expr: |
          sum by (peer, address) (
            count by (peer, address) (probe:krpingd_mesh:with_dead_flows)
            or count by (instance, device) (probe:krpingd_mesh:with_dead_flows)
              * on (instance, device) group_left (peer, address) port:krpingd_mesh:info
          ) >= 3
      - alert: RDMAHostFlowsFail
        expr: |
          (
            port:krpingd_mesh_with_dead_flows:count == scalar(max(port:krpingd_mesh_with_dead_flows:count))
            or port:krpingd_mesh_with_dead_flows:count and on (peer, address) port:krpingd_mesh:always_troubled
          ) * on (peer, address) group_left (host, device) port:krpingd_mesh:accused
        for: 2m
        labels: {severity: critical}
        annotations:
          cause: bad_path
          summary: >-
            New connections between {{ $labels.host }}{{ with $labels.device }} ({{ . }}){{ end }} and several peers fail,
            although its standing probes work.
            {{ range printf "port:krpingd_mesh:witness{peer=%q,address=%q}" $labels.peer $labels.address | query -}}
            Run "krpingd doctor --listen" on {{ $labels.host }}, and
            "krpingd doctor {{ .Labels.doctor }}" on {{ .Labels.watcher }}.
            {{- else }} Run "krpingd doctor" there.{{ end }}

      # The data of a Read flows from the peer to the watcher. A port that sends slowly therefore shows in the probes of its watchers,
      # and a port that receives slowly shows in its own probes. Each figure is a lower quartile, so one slow partner does not raise it.
      # A long Read shows the rate of a link, and a single packet shows its delay.
      - record: probe:krpingd_mesh_read_seconds:typical
        expr: |
          (
            label_replace(krpingd_mesh_long_read_seconds, "read", "long", "", "")
            or avg_over_time(krpingd_mesh_median_latency_seconds[1m]) and krpingd_mesh_up == 1
            or histogram_quantile(0.5, rate(krpingd_mesh_latency_seconds_bucket[5m]) unless on (instance) krpingd_mesh_host_info) > 0
          ) * on (instance, peer, device) group_left (address, rail) probe:krpingd_mesh:info
      - record: port:krpingd_mesh_read_seconds:quartile
        expr: |
          label_replace(quantile by (peer, address, rail, read) (0.25, probe:krpingd_mesh_read_seconds:typical), "direction", "out", "", "")
          or label_replace(max by (peer, address, rail, read) (
            quantile by (instance, device, rail, read) (0.25, probe:krpingd_mesh_read_seconds:typical)
              * on (instance, device) group_left (peer, address) port:krpingd_mesh:info
          ), "direction", "in", "", "")
      - alert: RDMAHostSlow
        expr: |
          max by (peer, address) (
            port:krpingd_mesh_read_seconds:quartile / on (rail, read, direction) group_left ()
              quantile by (rail, read, direction) (0.5, port:krpingd_mesh_read_seconds:quartile) > 2
          ) * on (peer, address) group_left (host, device) port:krpingd_mesh:name
        for: 5m
        labels: {severity: warning}
        annotations:
          cause: slow
          summary: >-
            The link of {{ $labels.host }}{{ with $labels.device }} ({{ . }}){{ end }} is slow:
            a Read takes {{ printf "%.1f" $value }} times as long as is usual on its rail.
            {{ range printf "port:krpingd_mesh:witness{peer=%q,address=%q}" $labels.peer $labels.address | query -}}
            To measure it, run "krpingd fabric {{ reReplaceAll " ?[^ ]*$" "" .Labels.doctor }}
            --hosts {{ $labels.host }}
            {{- range printf "topk(3, group by (watcher) (probe:krpingd_mesh:info{peer=%q,address=%q}))" $labels.peer $labels.address
            | query }},{{ .Labels.watcher }}{{ end }}".
            To look for loss, run "krpingd doctor --listen" on {{ $labels.host }}, and
            "krpingd doctor {{ .Labels.doctor }}" on {{ .Labels.watcher }}.{{ end }}

      - alert: RDMAPortRateLow
        expr: |
          (
            krpingd_mesh_port_rate_bytes_per_second
              < on (device, interface) group_left () quantile by (device, interface) (0.5, krpingd_mesh_port_rate_bytes_per_second)
            and on (device, interface) count by (device, interface) (
              krpingd_mesh_port_rate_bytes_per_second
                >= on (device, interface) group_left () quantile by (device, interface) (0.5, krpingd_mesh_port_rate_bytes_per_second)
            ) > count by (device, interface) (krpingd_mesh_port_rate_bytes_per_second) / 2
          ) * 8e-9 * on (instance) group_left (peer, host) node:krpingd_mesh:info
        for: 2m
        labels: {severity: warning}
        annotations:
          cause: slow
          summary: >-
            {{ $labels.device }} ({{ $labels.interface }}) of {{ $labels.host }} has a rate of {{ printf "%.4g" $value }} Gb/s,
            and the same port is faster on most hosts. Run "krpingd doctor --device {{ reReplaceAll ":.*" "" $labels.device }}" there.

      - alert: RDMAMeshHasNoNIC
        expr: (krpingd_mesh_device_ok == 0) * on (instance) group_left (peer, host) node:krpingd_mesh:info
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.host }} has no RDMA port that the mesh can use, and probes nothing. Run "krpingd doctor" there.'

      - alert: RDMAPortNotProbed
        expr: (krpingd_mesh_port_probes == 0) * on (instance) group_left (peer, host) node:krpingd_mesh:info
        for: 5m
        labels: {severity: warning}
        annotations:
          cause: not_tested
          summary: >-
            {{ $labels.device }} of {{ $labels.host }} has no probe, so a fault of that port would not be seen.
            Run "krpingd status" there, and check that it can reach the TCP port after --mesh-port on its peers.

      - alert: RDMANetworkNotProbed
        expr: max by (network) (krpingd_mesh_network_used) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          cause: not_tested
          summary: 'No node has an RDMA port in {{ $labels.network }}, so a rail may not be watched. Check the --network flags of the daemons.'

      # A port that was down or had no address when its daemon started has no series, so the number of ports is compared.
      - alert: RDMAPortMissing
        expr: |
          (count by (instance) (krpingd_mesh_port_probes) < scalar(floor(quantile(0.49, count by (instance) (krpingd_mesh_port_probes)))))
            * on (instance) group_left (peer, host) node:krpingd_mesh:info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.host }} has {{ $value }} usable RDMA ports, and most hosts have more. Run "krpingd doctor" there.'

      - alert: RDMAPortDown
        expr: (krpingd_mesh_port_up == 0) * on (instance) group_left (peer, host) node:krpingd_mesh:info
        for: 30s
        labels: {severity: critical}
        annotations:
          cause: port_down
          summary: >-
            {{ $labels.device }} ({{ $labels.interface }}) of {{ $labels.host }} is down.
            Run "krpingd doctor --device {{ reReplaceAll ":.*" "" $labels.device }}" there.

      # These are the counters of the physical link. The counters of retries also rise for a peer's fault.
      - alert: RDMAPortErrors
        expr: |
          (
            increase(krpingd_mesh_port_errors_total{counter=~"symbol_error|port_rcv_errors|link_error_recovery|link_downed"}[10m]) > 0
            or increase(krpingd_mesh_port_errors_total{counter=~"local_link_integrity_errors|rx_crc_errors|carrier_down_count"}[10m]) > 0
          ) * on (instance) group_left (peer, host) node:krpingd_mesh:info
        labels: {severity: warning}
        annotations:
          cause: link_errors
          summary: >-
            {{ $labels.counter }} of {{ $labels.device }} on {{ $labels.host }} is rising.
            Run "krpingd doctor --device {{ reReplaceAll ":.*" "" $labels.device }}" there.

      # A node that the others no longer list has left, and is not missed, unless no daemon is left to list any.
      - alert: RDMADaemonDown
        expr: |
          (up == 0) * on (job, instance) group_left (peer, host) topk by (job, instance) (1,
            last_over_time(node:krpingd_mesh:info[1d]) and on (peer) krpingd_mesh_up
            or last_over_time(node:krpingd_mesh:info[1d]) unless on (job) krpingd_mesh_up
          )
          or (
            up == 0 and on (job, instance) last_over_time(krpingd_build_info[1d])
            unless on (job, instance) last_over_time(krpingd_mesh_self_info[1d])
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            The krpingd {{ with $labels.host }}of {{ . }} {{ end }}at {{ $labels.instance }} cannot be scraped.
            Run "systemctl status krpingd" and "krpingd doctor" there.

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

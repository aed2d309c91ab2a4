# The mesh on the nodes' own NICs. It needs their network, and a device plugin that hands out /dev/infiniband. See docs/guides/mesh.md.
apiVersion: v1
kind: Namespace
metadata:
  name: krpingd-nics
  labels: {pod-security.kubernetes.io/enforce: privileged} # no other level allows hostNetwork
---
# List one address of each node. Its management address will do if the nodes reach each other on TCP port 10000. An edit needs no restart.
apiVersion: v1
kind: ConfigMap
metadata: {name: hosts, namespace: krpingd-nics}
data:
  hosts: |
    192.0.2.[1-3]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: mesh, namespace: krpingd-nics}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: krpingd}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: krpingd}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9791"}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      tolerations: [{operator: Exists, effect: NoSchedule}]
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      volumes: [{name: hosts, configMap: {name: hosts}}]
      containers:
        - name: krpingd
          image: localhost/krpingd:0.2.0 # where you have pushed it
          args: [serve, --no-mount, --mesh, /etc/krpingd/hosts, --metrics-addr, ":9791"]
          volumeMounts: [{name: hosts, mountPath: /etc/krpingd, readOnly: true}]
          env: [{name: KRPINGD_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}] # the name in the alerts
          resources:
            requests: {cpu: 20m, memory: 64Mi}
            limits: {memory: 256Mi, rdma/hca: 1} # the name that your device plugin gives
          ports: [{name: metrics, containerPort: 9791}]
          readinessProbe: {tcpSocket: {port: metrics}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}

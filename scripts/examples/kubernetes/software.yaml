# The mesh over the pod network, in software. It tests the network and no NIC, and needs no privilege. See docs/guides/mesh.md.
apiVersion: v1
kind: Namespace
metadata:
  name: krpingd
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
# Its name gives the address of every pod. One that is not ready stays in it, or nobody would miss it.
apiVersion: v1
kind: Service
metadata: {name: mesh, namespace: krpingd}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: krpingd}
  ports: [{name: metrics, port: 9791}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: mesh, namespace: krpingd}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: krpingd}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: krpingd}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9791"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      tolerations: [{operator: Exists, effect: NoSchedule}]
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: krpingd
          image: localhost/krpingd:0.2.0 # where you have pushed it
          args: [serve, --no-mount, --device, roce0, --mesh, "dns:mesh.krpingd.svc.cluster.local", --metrics-addr, ":9791"]
          env: [{name: KRPINGD_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}] # the name in the alerts
          resources:
            requests: {cpu: 20m, memory: 64Mi}
            limits: {memory: 256Mi}
          ports: [{name: metrics, containerPort: 9791}]
          readinessProbe: {tcpSocket: {port: metrics}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}

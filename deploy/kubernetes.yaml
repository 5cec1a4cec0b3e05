# Two replicas that share your Redis. Push the image, put its name below, and run:
#
#   kubectl create secret generic think-proxy \
#       --from-literal=store=rediss://:PASSWORD@HOST:6379/0 \
#       --from-literal=admin-token="$(openssl rand -hex 24)" \
#       --from-literal=metrics-token="$(openssl rand -hex 24)"
#   kubectl apply -f deploy/kubernetes.yaml
#
# Clients use http://think-proxy:8787, and metrics are on port 8788 of each pod. The memory limits
# are starting points, not measurements.
#
# A StatefulSet, because each replica keeps a thought log of its own.
apiVersion: v1
kind: ConfigMap
metadata:
  name: think-proxy
data:
  config.toml: |
    policy = "general"
    grace_seconds = 120
    max_held_mb = 512
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: think-proxy
spec:
  serviceName: think-proxy-replicas
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: think-proxy}
  template:
    metadata:
      labels: {app.kubernetes.io/name: think-proxy}
    spec:
      # The preStop pause, then grace_seconds, then time to end what still runs.
      terminationGracePeriodSeconds: 140
      # Service links are named THINK_PROXY_PORT and so on, like the proxy's own variables.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: think-proxy}
      containers:
        - name: proxy
          # Replace this with the image that you built from the Dockerfile and pushed.
          image: registry.example.com/think-proxy:0.2.0
          env:
            - {name: THINK_PROXY_CONFIG, value: /etc/think-proxy/config.toml}
            - {name: THINK_PROXY_ADMIN_HOST, value: 0.0.0.0}
            - {name: THINK_PROXY_ADMIN_PORT, value: "8788"}
            - name: THINK_PROXY_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: think-proxy, key: admin-token}
            - name: THINK_PROXY_METRICS_TOKEN
              valueFrom:
                secretKeyRef: {name: think-proxy, key: metrics-token, optional: true}
            - name: THINK_PROXY_STORE
              valueFrom:
                secretKeyRef: {name: think-proxy, key: store}
          ports:
            - {name: http, containerPort: 8787}
            - {name: admin, containerPort: 8788}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # Lenient, since a restart ends every stream that the replica carries.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # From SIGTERM on, new requests get a 503. Let the pod leave the Service first.
            preStop:
              exec:
                command: [sleep, "10"]
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/think-proxy}
            - {name: config, mountPath: /etc/think-proxy, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: think-proxy}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi} # above log_file_mb times log_files
---
apiVersion: v1
kind: Service
metadata:
  name: think-proxy
spec:
  selector: {app.kubernetes.io/name: think-proxy}
  ports:
    - {name: http, port: 8787, targetPort: http}
---
# A name for each replica, for its metrics and its viewer.
apiVersion: v1
kind: Service
metadata:
  name: think-proxy-replicas
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: think-proxy}
  ports:
    - {name: admin, port: 8788, targetPort: admin}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: think-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: think-proxy}

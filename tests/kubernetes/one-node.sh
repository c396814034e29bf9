#!/bin/bash
# one-node.sh FOLDER: a Kubernetes cluster of one node, until it is killed. It must be the first
# process of new network, mount and process namespaces, so that it changes nothing outside them.
set -eu
[[ $$ == 1 ]] || { echo "run it with: unshare --net --mount --pid --fork --mount-proc" >&2; exit 2; }
cd "$1"
node=10.200.0.1

mount --make-rprivate /
mount --make-rshared /
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /var/log
mount -t tmpfs tmpfs /var/lib
# The kubelet would write these settings of the machine's kernel, unless they hold its values.
for folder in vm kernel; do
    mount --bind -o ro /proc/sys/$folder /proc/sys/$folder
done
for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1; do
    file=$(mktemp -p .)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done

ip link set lo up
ip link add node0 type bridge
ip address add $node/24 dev node0
ip link set node0 up
ip route add default dev node0

openssl genrsa -out accounts.key 2048
echo 'admin,admin,1,"system:masters"' >tokens.csv
cat >kubeconfig <<END
apiVersion: v1
kind: Config
clusters: [{name: it, cluster: {server: "https://127.0.0.1:6443", insecure-skip-tls-verify: true}}]
users: [{name: it, user: {token: admin}}]
contexts: [{name: it, context: {cluster: it, user: it}}]
current-context: it
END
mkdir cni
cat >cni/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
cat >containerd.toml <<END
version = 2
root = "$PWD/containerd"
grpc.address = "$PWD/containerd.sock"
[plugins."io.containerd.internal.v1.opt"]
path = "$PWD/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/$SANDBOX_IMAGE"
restrict_oom_score_adj = true
cni = {bin_dir = "$CNI_PLUGINS", conf_dir = "$PWD/cni"}
END
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix://$PWD/containerd.sock
volumePluginDir: $PWD/volume-plugins
clusterDNS: [$node]
clusterDomain: cluster.local
resolvConf: ""
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: 1Mi}
END
cat >Corefile <<END
. {
    bind $node
    kubernetes cluster.local {
        kubeconfig $PWD/kubeconfig it
    }
}
END

start() {
    "$@" >"$1.log" 2>&1 &
}
start containerd --config containerd.toml
start etcd --data-dir etcd --unsafe-no-fsync
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certs --token-auth-file tokens.csv \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
    --service-account-issuer local --service-cluster-ip-range 10.96.0.0/24 \
    --advertise-address $node --kubelet-preferred-address-types InternalIP
until kubectl --kubeconfig kubeconfig --cache-dir cache get --raw /readyz >/dev/null 2>&1; do
    sleep 0.5
done
start kube-controller-manager --kubeconfig kubeconfig --leader-elect=false \
    --service-account-private-key-file accounts.key --root-ca-file certs/apiserver.crt \
    --flex-volume-plugin-dir volume-plugins
start kube-scheduler --kubeconfig kubeconfig --leader-elect=false
start kubelet --kubeconfig kubeconfig --config kubelet.yaml --root-dir "$PWD/kubelet" \
    --cert-dir kubelet-certs --node-ip $node --hostname-override node
start kube-proxy --kubeconfig kubeconfig --hostname-override node --conntrack-max-per-core 0 \
    --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
start coredns -conf Corefile
wait

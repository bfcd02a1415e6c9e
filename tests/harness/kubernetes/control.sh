# The control plane, and the services that a real cluster would find outside itself.
source "$(dirname "$0")/common.sh"

etcd --data-dir /run/etcd --unsafe-no-fsync --heartbeat-interval 10 --election-timeout 100 \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    --listen-peer-urls http://127.0.0.1:2380 >etcd.log 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$CONTROL" --allow-privileged \
    --tls-cert-file ../tls.crt --tls-private-key-file ../tls.key --token-auth-file ../tokens.csv \
    --authorization-mode RBAC --service-cluster-ip-range "$SERVICES" \
    --service-account-issuer https://kubernetes.default.svc \
    --service-account-key-file ../accounts.key --service-account-signing-key-file ../accounts.key \
    --kubelet-client-certificate ../tls.crt --kubelet-client-key ../tls.key \
    --kubelet-preferred-address-types InternalIP >apiserver.log 2>&1 &

(
    install -d -o nobody /run/postgres
    cd /run/postgres
    echo "$DATABASE_PASSWORD" >password
    as_nobody=(setpriv --reuid nobody --regid nogroup --clear-groups)
    "${as_nobody[@]}" "$POSTGRES/initdb" -D data --username space --pwfile password --auth scram-sha-256 \
        --encoding UTF8 --no-locale --no-sync
    echo "host all all all scram-sha-256" >>data/pg_hba.conf
    exec "${as_nobody[@]}" "$POSTGRES/postgres" -D data -h "$CONTROL" -k "" -c max_connections=200
) >postgres.log 2>&1 &
mkdir -p s3/space
MINIO_UPDATE=off MINIO_BROWSER=off MINIO_CI_CD=on "$MINIO" server --quiet --address "$CONTROL:9000" s3 \
    >minio.log 2>&1 &
"$PYTHON" -I "$(dirname "$0")/origin.py" "$ORIGIN" "$RESOLVER" >origin.log 2>&1 &

wait_for_api
kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --root-ca-file ../tls.crt --service-account-private-key-file ../accounts.key \
    --flex-volume-plugin-dir "$PWD/flex" --kube-api-qps 200 >controller.log 2>&1 &
kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 >scheduler.log 2>&1 &
# So that tests reach Services through no node. It insists on a Node to watch, so it borrows one's name.
until kubectl get node n1 >/dev/null 2>&1; do sleep 0.5; done
proxy --hostname-override n1 --bind-address "$CONTROL" &
wait

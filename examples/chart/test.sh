#!/bin/sh
# Run as: wherry test --image web:missing=fail-to-pull -- examples/chart/test.sh
set -eu
chart=$(dirname "$0")
expect_ready() {
	ready=$(kubectl get deployment/web -o 'jsonpath={.status.readyReplicas}')
	[ "${ready:-0}" = "$1" ] || { echo "${ready:-0} pods are ready, and $1 should be" >&2 && exit 1; }
}

echo "The pods are ready once their probe's delay has passed."
helm install web "$chart" >/dev/null
wherry test advance 30s
expect_ready 2

echo "They move when their node fails."
wherry test add-node
wherry test stop-node node-1
expect_ready 0
wherry test advance 6m
expect_ready 2

echo "An upgrade to an image that does not exist takes none of them away."
helm upgrade web "$chart" --set image=web:missing >/dev/null
wherry test advance 15m
expect_ready 2
wherry why deployment/web

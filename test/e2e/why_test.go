//go:build linux

package e2e

import (
	"fmt"
	"net"
	"strings"
)

var whyCases = []func(*space){whyExplainsPods, whyExplainsProbes, whyNamesAFirstOOMKill, whySeesARolloutWaitForItself}

// expectWhy creates pods, each from a name and a spec, and waits until the cause and the remedy of each match a pattern.
func (s *space) expectWhy(cases [][3]string) {
	s.Helper()
	for _, c := range cases {
		s.create(c[0], c[1])
	}
	for _, c := range cases {
		s.awaitWhy("pod/"+c[0], "(?s)cause: "+strings.Replace(c[2], " => ", ".*\n  remedy: ", 1))
	}
}

func whyExplainsPods(s *space) {
	registry, err := net.Listen("tcp", "127.0.0.1:0") // It never answers.
	s.check(err)
	defer registry.Close()
	node := s.cluster.field("nodes", ".items[0].metadata.name")
	s.kubectl("create", "configmap", "settings", "--from-literal=a=b")
	const mounts = `containers: [{volumeMounts: [{name: v, mountPath: /v}]}]`
	s.expectWhy([][3]string{
		{"slow", fmt.Sprintf(`containers: [{image: "%s/large:v1"}]`, registry.Addr()),
			`node \S+ has been pulling the image "\S+/large:v1" since \S+ => wait if the image is large`},
		{"init", `{initContainers: [{name: migrate, args: [do, echo waiting for db, sleep]}], containers: [{}]}`,
			`pod init waits for its init container migrate, .*\| waiting for db => if it should have finished`},
		{"hook", `containers: [{lifecycle: {postStart: {sleep: {seconds: 30}}}}]`,
			`container main .* its postStart hook is running => .*make the hook end`},
		{"badhook", `containers: [{lifecycle: {postStart: {exec: {command: [/app, exit, "1"]}}}}]`,
			`container main was stopped, because its postStart hook failed => correct the hook`},
		{"typo", `containers: [{command: [/ap]}]`, `container main cannot start: => correct its command, or put that file`},
		{"alien", `containers: [{command: [/etc/passwd]}]`, `container main .*exec format error => build the image for the node's`},
		{"plain", `containers: [{command: [/etc/hostname]}]`, `container main cannot start: => make the file executable`},
		{"shell", `containers: [{args: [exit, "127"]}]`,
			`container main exited with code 127: a shell did not find => correct its command`},
		{"root", `containers: [{securityContext: {runAsNonRoot: true}}]`, `container main cannot start: .*root => set runAsUser`},
		{"users", `{hostUsers: false, containers: [{}]}`, `container main cannot start: .*user namespaces => remove that`},
		{"path", `{volumes: [{name: v, hostPath: {path: /absent, type: Directory}}], ` + mounts + `}`,
			`a pod cannot be set up: .*/absent => make that path on the node`},
		{"nfs", `{volumes: [{name: v, nfs: {server: nfs.test, path: /}}], ` + mounts + `}`, `a pod cannot be set up: => use a PVC`},
		{"key", `{volumes: [{name: v, configMap: {name: settings, items: [{key: c, path: c}]}}], ` + mounts + `}`,
			`configmap "settings" has no key "c" => create it`},
		{"secret", `{volumes: [{name: v, secret: {secretName: absent}}], ` + mounts + `}`, `secret "absent" does not exist => create it`},
		{"gate", `{readinessGates: [{conditionType: example.com/lb}], containers: [{}]}`,
			`a pod is held by its readinessGates: .*example.com/lb => see to the controller that sets`},
		{"deadline", `{activeDeadlineSeconds: 1, containers: [{}]}`, `a pod failed: DeadlineExceeded => .*raise its activeDeadlineSeconds`},
		{"large", `{nodeName: ` + node + `, containers: [{resources: {requests: {cpu: 9999}}}]}`,
			`a pod failed: OutOfcpu => ask for less, or leave`},
		{"choosy", `{nodeName: ` + node + `, nodeSelector: {a: b}, containers: [{}]}`,
			`a pod failed: NodeAffinity => give the node the labels`},
	})
	s.kubectl("delete", "events", "--field-selector=involvedObject.name=secret") // as an hour would
	s.awaitWhy("pod/secret", `cause: secret "absent" does not exist`)
	s.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")
}

func whyExplainsProbes(s *space) {
	probed := func(probe string) string {
		return `containers: [{args: [health, /absent], readinessProbe: {periodSeconds: 1, ` + probe + `}}]`
	}
	s.expectWhy([][3]string{
		{"deaf", probed(`tcpSocket: {port: 9001}`),
			`container main fails its readiness probe .*refused => have the program listen on that port`},
		{"unwell", probed(`httpGet: {port: 9000}`), `container main fails .*503 => the program itself says`},
		{"scheme", probed(`httpGet: {port: 9000, scheme: HTTPS}`), `container main fails => correct the probe's scheme`},
		{"slow", probed(`exec: {command: [/app, sleep]}`), `container main fails => raise the probe's timeoutSeconds`},
		{"curl", probed(`exec: {command: [curl]}`), `container main fails => correct the probe's command`},
		{"late", probed(`tcpSocket: {port: 9000}, initialDelaySeconds: 600`),
			`container main has not passed => it is first tried 600s after`},
	})
	s.kubectl("delete", "pods", "--all", "--wait=false")
}

// The container waits when it is started again, so its pod is ready.
func whyNamesAFirstOOMKill(s *space) {
	s.deploy("web", `{volumes: [{name: v, emptyDir: {}}], containers: [{name: c, image: "tools:v1", resources: {limits: {memory: 30Mi}},
  args: [do, await /v/go, rm /v/go, fill 200], volumeMounts: [{name: v, mountPath: /v}]}]}`)
	s.kubectl("rollout", "status", "deployment/web", "--timeout=1m")
	s.try("", "exec", "deployment/web", "--", "/app", "append", "/v/go") // which the kill may take along
	s.awaitWhy("deployment/web",
		`is ready: .*after 1 restart; at \S+ container c .* ran out of memory \(limit 30Mi\), so raise its memory limit`)
}

func whySeesARolloutWaitForItself(s *space) {
	s.deploy("web", `{containers: [{name: c, image: "tools:v1", ports: [{containerPort: 80, hostPort: 18023}]}]}`)
	s.kubectl("rollout", "status", "deployment/web", "--timeout=1m")
	s.kubectl("rollout", "restart", "deployment/web")
	s.awaitWhy("deployment/web", `has given port 18023 to pod \S+/web-\S+\n  remedy: its own old pod holds the host port, .*Recreate`)
	s.kubectl("patch", "deployment/web", "-p", `{"spec": {"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}}}`)
	s.awaitWhy("deployment/web", `is ready: 1 of 1 pod ready at revision 2`)
}

//go:build vm

package vm

import (
	"context"
	"fmt"
	"net"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
)

func upgrade(s *server) {
	// It fits the machine, and not what the machine has left after its reserve.
	s.create("large", `containers: [{args: [sleep 1d], resources: {requests: {memory: 440Mi}}}]`)
	s.await("large", "Running ready")

	s.run("dpkg --force-confold -i /mnt/current.deb; sync")
	s.same(s.run("dpkg-query -W -f '${Version}' wherry"), "2.0.0")
	s.run(`test /proc/$(systemctl show -P MainPID wherry)/exe -ef /usr/bin/wherry`)
	s.answering(func() {
		s.create("new", `{restartPolicy: Never, containers: [{args: [echo hello]}]}`)
		s.same(s.logs("new"), "hello")
	})
	s.await("large", "Running ready")
	s.expectProtection()
	s.run("test ! -e /srv/stops")
}

// expectProtection also checks that the server's cgroup has no slice above it, whose own settings would bound these.
func (s *server) expectProtection() {
	s.same(s.run(`cat /proc/$(systemctl show -P MainPID wherry)/cgroup; cd /sys/fs/cgroup/wherry.service; cat memory.min cpu.weight`),
		"0::/wherry.service", fmt.Sprint(64<<20), "200")
}

// room logs what the machine has left for applications, beside one small pod.
func room(s *server) {
	node, err := s.node()
	check(s.T, err)
	allocatable := node.Status.Allocatable.Memory().Value() >> 20
	var total, available int64
	s.check(fmt.Sscan(s.run(`awk '/^Mem(Total|Available):/ {print int($2/1024)}' /proc/meminfo | xargs`), &total, &available))
	s.Logf("of %d MiB, %d MiB are available and %d MiB allocatable", total, available, allocatable)
	if available < allocatable {
		s.Error("the node offers pods more memory than the machine has left")
	}
}

func unit(s *server) {
	s.expectProtection()
	var limit, buckets int
	s.check(fmt.Sscan(s.run("cd /proc/sys/net/netfilter; cat nf_conntrack_max nf_conntrack_buckets"), &limit, &buckets))
	if limit < 50_000 || buckets < limit {
		s.Errorf("the kernel tracks %d connections in %d buckets", limit, buckets)
	}
	s.run("systemctl restart wherry; systemctl stop wherry; systemctl start wherry; test ! -e /srv/stops")
}

func underRunc(s *server) { s.expectIsolation("runc") }

func underCrun(s *server) {
	s.run("mv /usr/sbin/runc /usr/sbin/runc.away; systemctl restart wherry")
	defer s.run("mv /usr/sbin/runc.away /usr/sbin/runc; systemctl restart wherry")
	s.expectIsolation("crun")
	s.removePods()
}

func (s *server) expectIsolation(program string) {
	node, err := s.node()
	check(s.T, err)
	if version := node.Status.NodeInfo.ContainerRuntimeVersion; !strings.HasSuffix(version, "+"+program) {
		s.Fatalf("the node runs %s", version)
	}
	s.answering(func() {
		s.expectLimits()
		const look = `args: ["cat /proc/self/attr/current; mount -t tmpfs none /srv 2>/dev/null && echo mounted; true"]`
		s.create("confined", `{restartPolicy: Never, containers: [{`+look+`, securityContext: {capabilities: {add: [SYS_ADMIN]}}}]}`)
		s.create("privileged", `{restartPolicy: Never, containers: [{`+look+`, securityContext: {privileged: true}}]}`)
		s.same(s.logs("confined"), "wherry-default (enforce)")
		s.same(s.logs("privileged"), "unconfined", "mounted")
	})
}

func (s *server) expectLimits() {
	const limits = `resources: {limits: {memory: 32Mi, cpu: 250m}}`
	s.create("limited", `{restartPolicy: Never, containers: [{`+limits+`,
		args: ["cd /sys/fs/cgroup; cat memory.max cpu.max; while grep -qx 'nr_throttled 0' cpu.stat; do :; done"]}]}`)
	s.create("greedy", `{restartPolicy: Never, containers: [{`+limits+`, args: [tail /dev/zero]}]}`)
	s.same(s.logs("limited"), fmt.Sprint(32<<20), "25000 100000")
	s.await("greedy", "Failed OOMKilled:137")
}

// insideAContainer runs a second server as a privileged container would: in namespaces
// of its own, where it is one of the processes at the root of the cgroups.
func insideAContainer(s *server) {
	s.run(`cat >/run/box <<'END'
		case $1 in
		runtime)
			cd /sys/fs/cgroup/system.slice/box.service
			mkdir runtime container
			echo 0 >runtime/cgroup.procs
			echo +cpu +memory +pids >cgroup.subtree_control
			exec unshare --mount --net --pid --fork --mount-proc sh -e /run/box enter ;;
		enter)
			echo 0 >container/cgroup.procs
			cd /
			exec unshare --cgroup sh -e /run/box init ;;
		init)
			umount --lazy /sys/fs/cgroup
			mount -t cgroup2 none /sys/fs/cgroup
			busybox ip link set lo up
			wherry up --data-dir /var/lib/box & wait ;;
		esac
END
		systemd-run --unit box -p Delegate=yes -p KillSignal=SIGKILL sh -e /run/box runtime`)
	defer s.run("systemctl stop box; systemctl reset-failed box; rm -rf /var/lib/box")
	s.becomes("", func() (string, error) { return s.try("test -e /var/lib/box/kubeconfig") })
	s.run("wherry image load --data-dir /var/lib/box /mnt/shell.tar")

	config := s.config("/var/lib/box/kubeconfig")
	config.Dial = func(context.Context, string, string) (net.Conn, error) {
		near, far := net.Pipe()
		relay := s.ssh(s.Context(), "nsenter -n -t $(systemctl show -P MainPID box) busybox nc 127.0.0.1 6443")
		relay.Stdin, relay.Stdout = far, far
		context.AfterFunc(s.Context(), func() { _ = far.Close() })
		go func() { _ = relay.Run() }()
		return near, nil
	}
	box := *s
	box.client = kubernetes.NewForConfigOrDie(config)
	s.answering(box.expectLimits)
}

// bareKernel boots as Raspberry Pi OS does, with no memory controller. It also has AppArmor and no parser for it.
func bareKernel(s *server) {
	s.run("mv /usr/sbin/apparmor_parser /usr/sbin/apparmor_parser.away")
	s.shutDown(s.T)
	s.boot(s.T, "cgroup_disable=memory")
	s.settle()

	s.create("plain", `{restartPolicy: Never, containers: [{args: [cat /proc/self/attr/current]}]}`)
	s.create("strict", `{securityContext: {appArmorProfile: {type: RuntimeDefault}}, containers: [{args: ["true"]}]}`)
	s.create("limited", `{restartPolicy: Never, containers: [{args: ["true"], resources: {limits: {memory: 32Mi}}}]}`)
	s.same(s.logs("plain"), "unconfined")
	s.await("strict", "Pending CreateContainerConfigError")
	s.awaitEvent("Warning limited Failed")
	for _, remedy := range []string{"cgroup_enable=memory", "of the package apparmor"} {
		s.same(s.run("journalctl -b -u wherry | grep -c 'level=WARN.*"+remedy+"'"), "1")
	}
}

func (s *server) createConfigMap(name, value string) {
	s.Helper()
	configMap := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: map[string]string{"value": value}}
	s.check(s.client.CoreV1().ConfigMaps("default").Create(s.Context(), configMap, metav1.CreateOptions{}))
}

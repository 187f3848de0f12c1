//go:build linux

package e2e

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/wherry-k8s/wherry/internal/store/etcd/etcdtest"
)

// replica is one `wherry up --etcd`, on a machine of its own.
type replica struct {
	*cluster
	*machine
}

// servers is a control plane on a lan, with its etcd members on further machines.
type servers struct {
	t        testing.TB
	lan      *lan
	members  []*etcdtest.Member
	storage  []*machine // of the members
	etcd     string     // the value of --etcd
	replicas []replica
}

func startEtcd(t testing.TB, members int) *servers {
	s := &servers{t: t, lan: newLAN(t)}
	for i := range members {
		m := s.lan.add(fmt.Sprint("etcd-", i))
		s.storage, s.members = append(s.storage, m), append(s.members, &etcdtest.Member{Address: m.address, Launch: m.within})
	}
	s.etcd = strings.Join(etcdtest.Start(t, s.members), ",")
	return s
}

// add starts one more server. The first leads.
func (s *servers) add(flags ...string) replica {
	s.t.Helper()
	r := s.prepare(append(flags, "--etcd", s.etcd)...)
	r.start()
	return r
}

// prepare gives a server its machine, which is reset when the test ends.
func (s *servers) prepare(flags ...string) replica {
	r := replica{newCluster(s.t, flags...), s.lan.add(fmt.Sprint("server-", len(s.replicas)))}
	r.kubeconfig = filepath.Join(r.dataDir, "kubeconfig") // the one that `wherry token` uses too
	s.t.Cleanup(func() {
		if s.t.Failed() {
			s.t.Logf("the log of %s:\n%s", r.name, r.serverLog())
		}
		r.stop()
		worker(r).reset()
	})
	s.replicas = append(s.replicas, r)
	return r
}

func (r replica) start() {
	r.t.Helper()
	r.startWith(r.within)
	r.exposeKubeconfig()
}

// exposeKubeconfig makes it work from outside the server's machine.
func (r replica) exposeKubeconfig() {
	r.kubectl("config", "set-cluster", "wherry", "--server", "https://"+r.address+":6443")
}

// leads reports whether the last that a server has logged of its role is that it leads.
func (r replica) leads() bool {
	log := r.serverLog()
	return r.server != nil &&
		strings.LastIndex(log, "msg=leading") > max(strings.LastIndex(log, "msg=following"), strings.LastIndex(log, `msg="not serving"`))
}

func (s *servers) leader() (leader replica) {
	s.t.Helper()
	eventually(s.t, func() error {
		leading := slices.DeleteFunc(slices.Clone(s.replicas), func(r replica) bool { return !r.leads() })
		if len(leading) != 1 {
			return fmt.Errorf("%d servers say that they lead", len(leading))
		}
		leader = leading[0]
		return nil
	})
	return leader
}

// refused runs a command of wherry's that must fail for a reason.
func (c *cluster) refused(reason string, args ...string) {
	c.t.Helper()
	if _, err := c.run("", program(c.t, "wherry"), args...); err == nil || !strings.Contains(err.Error(), reason) {
		c.t.Errorf("got %v, want a refusal with %q", err, reason)
	}
}

// ownSlices selects the EndpointSlice of each server.
const ownSlices = "endpointslice.kubernetes.io/managed-by=kube-apiserver"

func TestAnyServerAnswersAnyUser(t *testing.T) {
	t.Parallel()
	s := startEtcd(t, 1)
	first, second := s.add("--runtime", "simulated"), s.add("--runtime", "simulated")
	second.apply(web)
	second.awaitRollout("web")
	if log := second.kubectl("logs", "deployment/web"); !strings.Contains(log, "simulated") {
		t.Errorf("the log is %q", log)
	}
	awaitServers := func(want string) {
		t.Helper()
		eventually(t, func() error {
			for object, path := range map[string]string{"endpoints/kubernetes": "..ip", "endpointslice/kubernetes": "..addresses[0]"} {
				if got := second.field(object, path); got != want {
					return fmt.Errorf("%s has %q, want %q", object, got, want)
				}
			}
			return nil
		})
	}
	both := first.address + " " + second.address
	awaitServers(both)
	if got := first.kubectl("get", "endpointslices", "-l", ownSlices, "-o", "jsonpath={..addresses[0]}"); got != both {
		t.Errorf("the servers are listed as %q, want %q", got, both)
	}

	admin := first.restConfig()
	admin.Host = second.restConfig().Host
	account, forged := rest.AnonymousClientConfig(admin), rest.AnonymousClientConfig(admin)
	account.BearerToken, forged.BearerToken = first.kubectl("create", "token", "default"), "forged"
	impersonating := rest.CopyConfig(admin)
	impersonating.Impersonate.UserName = "someone"
	for want, config := range map[string]*rest.Config{
		"admin": admin, "system:serviceaccount:default:default": account, "someone": impersonating,
		`User "system:anonymous" cannot`: rest.AnonymousClientConfig(admin), "Unauthorized": forged,
	} {
		reviews := kubernetes.NewForConfigOrDie(config).AuthenticationV1().SelfSubjectReviews()
		review, err := reviews.Create(t.Context(), &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
		if err == nil && review.Status.UserInfo.Username != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, %v; want %s", review.Status.UserInfo, err, want)
		}
	}

	// Only a server can speak for a client, and a client cannot make it speak as itself.
	for _, r := range s.replicas {
		config := rest.CopyConfig(account)
		config.NextProtos = []string{"http/1.1"}
		client, err := rest.HTTPClientFor(config)
		r.must("", err)
		for name, value := range map[string]string{
			"Wherry-Client-Certificates": certificateOf(admin), "Connection": "Wherry-Client-Certificates",
		} {
			req, _ := http.NewRequest(http.MethodGet, r.restConfig().Host+"/api/v1/secrets", nil)
			req.Header.Set(name, value)
			resp, err := client.Do(req)
			r.must("", err)
			body, _ := io.ReadAll(resp.Body)
			_ = resp.Body.Close()
			if resp.StatusCode != http.StatusForbidden && resp.StatusCode != http.StatusServiceUnavailable {
				t.Errorf("with the header %s, %s answered %s", name, r.name, body)
			}
		}
	}

	first.refused("has --service-cidr 10.96.0.0/16", "up", "--etcd", s.etcd, "--runtime", "none",
		"--data-dir", t.TempDir(), "--listen", ":0", "--service-cidr", "10.97.0.0/16")
	first.refused("could not reach each other", "up", "--etcd", s.etcd,
		"--runtime", "none", "--data-dir", t.TempDir(), "--listen", "127.0.0.1:0")

	first.stop()
	second.kubectl("scale", "deployment/web", "--replicas=1")
	second.awaitRollout("web")
	awaitServers(second.address)
}

func certificateOf(config *rest.Config) string {
	lines := strings.Split(strings.TrimSpace(string(config.CertData)), "\n")
	return strings.Join(lines[1:len(lines)-1], "")
}

func TestWithoutQuorumWritesFailClearlyAndThenResume(t *testing.T) {
	t.Parallel()
	s := startEtcd(t, 3)
	s.add("--runtime", "none")
	s.add("--runtime", "none")
	s.replicas[1].kubectl("create", "configmap", "before")
	s.members[0].Kill()
	eventually(t, func() error { // one member can be spared
		_, err := s.replicas[1].try("annotate", "configmap/before", "--overwrite", "a=b")
		return err
	})

	s.members[1].Kill()
	for _, r := range s.replicas {
		_, err := r.try("create", "--raw", "/api/v1/namespaces/default/configmaps", "-f", configMapFile(t, "during"))
		if err == nil || !strings.Contains(err.Error(), "etcd is down or has no quorum") {
			t.Errorf("%s answered %v", r.name, err)
		}
		eventually(t, func() error {
			if _, err := r.try("get", "--raw", "/readyz"); err == nil || !strings.Contains(err.Error(), "cannot serve") {
				return fmt.Errorf("%s is ready: %w", r.name, err)
			}
			return nil
		})
		r.kubectl("get", "--raw", "/livez")
	}

	s.members[0].Start()
	for _, r := range s.replicas {
		eventually(t, func() error {
			_, err := r.try("annotate", "configmap/before", "--overwrite", "a="+r.name)
			return err
		})
	}
}

func TestAServerMakesNoNewClusterWhenEtcdComesBackEmpty(t *testing.T) {
	member := etcdtest.One(t)
	c := newCluster(t, "--runtime", "none", "--etcd", member.URL)
	c.start()
	c.kubectl("create", "configmap", "kept")
	file := filepath.Join(c.home, "backup")
	c.wherry("backup", file)

	member.Kill()
	etcdtest.Start(t, []*etcdtest.Member{{Address: member.Address}})
	<-c.exited
	c.server = nil
	if !strings.Contains(c.serverLog(), "that this etcd does not have") {
		t.Fatalf("the log is:\n%s", c.serverLog())
	}
	c.wherry("restore", file, "--etcd", member.URL)
	c.start()
	c.kubectl("get", "configmap/kept")
}

func configMapFile(t testing.TB, name string) string {
	path := filepath.Join(t.TempDir(), "configmap.json")
	err := os.WriteFile(path, fmt.Appendf(nil, `{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":%q}}`, name), 0o600)
	if err != nil {
		t.Fatal(err)
	}
	return path
}

func TestAClusterMovesToEtcdAndBack(t *testing.T) {
	etcd := etcdtest.One(t).URL
	c := newCluster(t, "--runtime", "simulated")
	c.start()
	c.apply(web)
	c.awaitRollout("web")
	original, file := c.restConfig(), filepath.Join(c.home, "backup")
	identities := func() string { return c.field("deployments,pods,services", "..metadata.uid") }
	want := identities()
	check := func(note string) {
		t.Helper()
		c.start()
		if got := identities(); got != want {
			t.Errorf("the objects are %s, want %s", got, want)
		}
		_, err := kubernetes.NewForConfigOrDie(original).CoreV1().ConfigMaps("default").
			Create(t.Context(), configMap(note, 1), metav1.CreateOptions{})
		c.must("", err)
	}
	up := []string{"up", "--runtime", "simulated", "--data-dir", c.dataDir}

	c.stop()
	c.wherry("backup", file)
	c.wherry("restore", file, "--etcd", etcd)
	c.refused("already has a cluster", "restore", file, "--etcd", etcd)
	c.refused("holds a cluster", append(up, "--etcd", etcd)...)
	c.must("", os.Remove(filepath.Join(c.dataDir, "store.db")))
	c.flags = append(c.flags, "--etcd", etcd)
	check("in-etcd")

	c.wherry("backup", file) // through the server
	c.stop()
	c.refused("belongs to a cluster in etcd", up...)
	c.refused("that this etcd does not have", append(up, "--etcd", etcd, "--etcd-prefix", "/mistyped")...)
	c.refused("has no effect without", "backup", file, "--etcd-prefix", "/wherry")
	c.wherry("backup", file, "--etcd", etcd)
	c.wherry("restore", file)
	c.flags = c.flags[:2]
	check("back")
	c.kubectl("get", "configmap/in-etcd")
	if servers := c.kubectl("get", "endpointslices", "-l", ownSlices, "-o", "name"); servers != "" {
		t.Errorf("servers are still listed: %s", servers)
	}
}

//go:build linux

package oci

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

// A machine has only one version of cgroups, so the other's files are given here.
func TestBothVersionsOfCgroupsGiveTheSameCounters(t *testing.T) {
	want := nodeapi.Counters{
		CPU: 3 * time.Second, UserCPU: 2 * time.Second, SystemCPU: time.Second,
		Quota: &nodeapi.Quota{
			Limit: time.Second / 20, Period: time.Second / 10, Periods: 9, ThrottledPeriods: 4, Throttled: time.Second / 2,
		},
		Memory: 1000, WorkingSet: 900, RSS: 600, Cache: 300, Swap: 50, PageFaults: 70, MajorFaults: 7, OOMKills: 1, Threads: 5,
		IO: map[string]nodeapi.IO{"4095:7": {Reads: 1, Writes: 2, ReadBytes: 512, WrittenBytes: 8192}},
	}
	for unified, files := range map[bool]map[string]string{
		false: {
			"cpuacct.usage": "3000000000", "cpuacct.stat": "user 200\nsystem 100", "cpu.cfs_quota_us": "50000",
			"cpu.stat":              "nr_periods 9\nnr_throttled 4\nthrottled_time 500000000",
			"memory.usage_in_bytes": "1000", "memory.limit_in_bytes": "9223372036854771712", "pids.current": "5",
			"memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 1",
			"memory.stat": "rss 1\ntotal_cache 300\ntotal_rss 600\ntotal_swap 50\ntotal_pgfault 70\ntotal_pgmajfault 7\n" +
				"total_inactive_file 100",
			"blkio.throttle.io_service_bytes_recursive": "4095:7 Read 512\n4095:7 Write 8192\n4095:8 Read 0\nTotal 8704",
			"blkio.throttle.io_serviced_recursive":      "4095:7 Read 1\n4095:7 Write 2\n4095:7 Total 3\nTotal 3",
		},
		true: {
			"cpu.stat": "usage_usec 3000000\nuser_usec 2000000\nsystem_usec 1000000\nnr_periods 9\nnr_throttled 4\nthrottled_usec 500000",
			"cpu.max":  "50000 100000", "memory.current": "1000", "memory.max": "max", "memory.swap.current": "50", "pids.current": "5",
			"memory.events": "low 0\nhigh 0\nmax 8\noom 2\noom_kill 1",
			"memory.stat":   "anon 600\nfile 300\ninactive_file 100\npgfault 70\npgmajfault 7",
			"io.stat":       "4095:7 rbytes=512 wbytes=8192 rios=1 wios=2 dbytes=0 dios=0\n4095:8 ",
		},
	} {
		dir := t.TempDir()
		c := cgroups{root: filepath.Join("../../../..", dir), unified: unified} // which climbs out of the mount
		for name, content := range files {
			if err := os.WriteFile(filepath.Join(dir, name), []byte(content+"\n"), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		got, err := c.counters("")
		want.Cgroup = dir
		if diff := cmp.Diff(want, got); err != nil || diff != "" {
			t.Errorf("unified %t: %v\n%s", unified, err, diff)
		}
		if _, err := c.counters("gone"); err == nil {
			t.Errorf("unified %t: a group that has gone has counters", unified)
		}
	}
}

//go:build linux

package oci

import (
	"fmt"
	"math"
	"os"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

// tick is the unit of time in /proc/stat and cpuacct.stat. USER_HZ is 100 on every architecture that Go supports.
const tick = 10 * time.Millisecond

// rows returns the words of each line of a file. One that cannot be read has none, since a kernel may lack any controller.
func rows(path string) (rows [][]string) {
	data, _ := os.ReadFile(path)
	for line := range strings.Lines(string(data)) {
		if fields := strings.Fields(line); len(fields) > 0 {
			rows = append(rows, fields)
		}
	}
	return rows
}

// numbers reads a file whose lines each begin with a key and a number.
func numbers(path string) map[string]int64 {
	values := map[string]int64{}
	for _, row := range rows(path) {
		if len(row) > 1 {
			values[row[0]], _ = strconv.ParseInt(row[1], 10, 64)
		}
	}
	return values
}

// counters fails for a group that has gone. Of the rest, what the kernel does not count is zero.
func (c cgroups) counters(group string) (nodeapi.Counters, error) {
	single := func(v1, v2 string) int64 {
		n, _ := number(c.file(group, c.choose(v1, v2)), "")
		return n
	}
	cpu, memory := numbers(c.file(group, "cpu.stat")), numbers(c.file(group, "memory.stat"))
	out := nodeapi.Counters{
		Cgroup: path.Join("/", c.root, group), Quota: c.quota(group, cpu), IO: c.transfers(group),
		Memory: single("memory.usage_in_bytes", "memory.current"), MemoryLimit: single("memory.limit_in_bytes", "memory.max"),
		RSS: memory[c.choose("total_rss", "anon")], Cache: memory[c.choose("total_cache", "file")],
		PageFaults: memory[c.choose("total_pgfault", "pgfault")], MajorFaults: memory[c.choose("total_pgmajfault", "pgmajfault")],
		OOMKills: numbers(c.file(group, c.choose("memory.oom_control", "memory.events")))["oom_kill"],
		Threads:  single("pids.current", "pids.current"),
	}
	if c.unified {
		out.UserCPU, out.SystemCPU = time.Duration(cpu["user_usec"])*time.Microsecond, time.Duration(cpu["system_usec"])*time.Microsecond
		out.Swap = single("", "memory.swap.current")
	} else {
		ticks := numbers(c.file(group, "cpuacct.stat"))
		out.UserCPU, out.SystemCPU = time.Duration(ticks["user"])*tick, time.Duration(ticks["system"])*tick
		out.Swap = memory["total_swap"]
	}
	if out.MemoryLimit > math.MaxInt64/2 { // how version 1 says that there is none
		out.MemoryLimit = 0
	}
	usage, err := c.usage(group)
	out.CPU, out.WorkingSet = usage.CPU, usage.Memory
	return out, err
}

// quota returns nil for a group that has no limit on CPU. stat is its cpu.stat.
func (c cgroups) quota(group string, stat map[string]int64) *nodeapi.Quota {
	setting, _ := os.ReadFile(c.file(group, c.choose("cpu.cfs_quota_us", "cpu.max")))
	var limit time.Duration
	if _, err := fmt.Sscan(string(setting), &limit); err != nil || limit <= 0 { // "max" in version 2, and -1 in version 1
		return nil
	}
	throttled := time.Duration(stat["throttled_time"])
	if c.unified {
		throttled = time.Duration(stat["throttled_usec"]) * time.Microsecond
	}
	return &nodeapi.Quota{
		Limit: limit * time.Microsecond, Period: cpuPeriod * time.Microsecond,
		Periods: stat["nr_periods"], ThrottledPeriods: stat["nr_throttled"], Throttled: throttled,
	}
}

// transfers returns what a group has read and written, by device.
func (c cgroups) transfers(group string) map[string]nodeapi.IO {
	counts := map[string]map[string]int64{}
	note := func(device, name, value string) {
		if counts[device] == nil {
			counts[device] = map[string]int64{}
		}
		counts[device][name], _ = strconv.ParseInt(value, 10, 64)
	}
	if c.unified {
		for _, row := range rows(c.file(group, "io.stat")) { // 8:0 rbytes=512 wbytes=0 rios=1 wios=0
			for _, pair := range row[1:] {
				name, value, _ := strings.Cut(pair, "=")
				note(row[0], name, value)
			}
		}
	} else {
		for unit, file := range map[string]string{"bytes": "io_service_bytes_recursive", "ios": "io_serviced_recursive"} {
			for _, row := range rows(c.file(group, "blkio.throttle."+file)) { // 8:0 Read 512
				if len(row) == 3 {
					note(row[0], row[1]+unit, row[2])
				}
			}
		}
	}
	devices, read, write := map[string]nodeapi.IO{}, c.choose("Read", "r"), c.choose("Write", "w")
	for device, n := range counts {
		io := nodeapi.IO{Reads: n[read+"ios"], Writes: n[write+"ios"], ReadBytes: n[read+"bytes"], WrittenBytes: n[write+"bytes"]}
		if io != (nodeapi.IO{}) {
			devices[deviceName(device)] = io
		}
	}
	return devices
}

// machineCPU returns the time that all processors have spent in programs, and in the kernel.
func machineCPU() (user, system time.Duration, err error) {
	stat, err := os.ReadFile("/proc/stat")
	if err != nil {
		return 0, 0, err
	}
	var nice, idle, waiting, irq, softIRQ time.Duration
	if _, err := fmt.Sscanf(string(stat), "cpu %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &waiting, &irq, &softIRQ); err != nil {
		return 0, 0, fmt.Errorf("read /proc/stat: %w", err)
	}
	return (user + nice) * tick, (system + irq + softIRQ) * tick, nil
}

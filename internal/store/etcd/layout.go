package etcd

import (
	"strconv"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/wherry-k8s/wherry/internal/store"
)

// layout is the keys of one cluster; see the package comment.
type layout struct {
	all                                        string
	data, format, revision, objects, restoring string
	members, servers, leader                   string
}

func newLayout(prefix string) layout {
	all := strings.TrimSuffix(prefix, "/") + "/"
	data, members := all+"data/", all+"members/"
	return layout{
		all:  all,
		data: data, format: data + "format", revision: data + "revision", objects: data + "objects/", restoring: data + "restoring",
		members: members, servers: members + "servers/", leader: members + "leader",
	}
}

func absent(key string) clientv3.Cmp { return clientv3.Compare(clientv3.CreateRevision(key), "=", 0) }

func holds(key, value string) clientv3.Cmp { return clientv3.Compare(clientv3.Value(key), "=", value) }

func decimal(n uint64) string { return strconv.FormatUint(n, 10) }

// writes returns the operations that store records.
func (k layout) writes(records []store.Record) []clientv3.Op {
	ops := make([]clientv3.Op, 0, len(records)+3)
	for _, r := range records {
		if key := k.objects + r.Key.String(); r.Value == nil {
			ops = append(ops, clientv3.OpDelete(key))
		} else {
			ops = append(ops, clientv3.OpPut(key, string(r.Value)))
		}
	}
	return ops
}

func (k layout) putFormat() clientv3.Op { return clientv3.OpPut(k.format, decimal(store.Format)) }

func (k layout) putRevision(revision uint64) clientv3.Op {
	return clientv3.OpPut(k.revision, decimal(revision))
}

// capacity keeps a batch of small transactions, with their keys, within etcd's
// default limits of 128 operations and 1.5 MiB.
func capacity() (records, bytes int) { return 120, 1 << 20 }

package etcd

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/wherry-k8s/wherry/internal/store"
)

const pageSize = 1000

// mirror is a copy of the keys under a prefix.
type mirror struct {
	client *Client
	prefix string
	at     int64 // etcd's revision; zero until it is loaded

	objects map[string][]byte           // by store key
	others  map[string]*mvccpb.KeyValue // by etcd key
}

// load reads every key, in pages of one revision.
func (m *mirror) load(ctx context.Context) error {
	m.at, m.objects, m.others = 0, map[string][]byte{}, map[string]*mvccpb.KeyValue{}
	var at int64
	for from, more := m.prefix, true; more; {
		var page *clientv3.GetResponse
		err := m.client.call(ctx, patience, func(ctx context.Context, etcd *clientv3.Client) (err error) {
			page, err = etcd.Get(ctx, from, clientv3.WithRange(clientv3.GetPrefixRangeEnd(m.prefix)), clientv3.WithLimit(pageSize), clientv3.WithRev(at))
			return err
		})
		if errors.Is(err, rpctypes.ErrCompacted) {
			return m.load(ctx)
		} else if err != nil {
			return err
		}
		if at == 0 {
			at = page.Header.Revision
		}
		for _, kv := range page.Kvs {
			m.put(kv)
			from = string(kv.Key) + "\x00"
		}
		more = page.More
	}
	m.at = at
	return nil
}

func (m *mirror) put(kv *mvccpb.KeyValue) {
	key, keys := string(kv.Key), m.client.keys
	if name, ok := strings.CutPrefix(key, keys.objects); ok {
		m.objects[name] = kv.Value
	} else if strings.HasPrefix(key, keys.data) || strings.HasPrefix(key, keys.members) {
		m.others[key] = kv
	}
}

// follow keeps the copy current, and calls changed at first and then after each
// change to the members, until that fails or is done.
func (m *mirror) follow(ctx context.Context, changed func() (done bool, err error)) error {
	for {
		if m.at == 0 {
			if err := m.load(ctx); err != nil {
				return err
			}
		}
		if done, err := changed(); done || err != nil {
			return err
		}
		switch err := m.client.attempt(ctx, 0, m.untilMembersChange); {
		case errors.Is(err, rpctypes.ErrCompacted):
			m.at = 0
		case Unreachable(err) && sleep(ctx, retryDelay):
		case err != nil:
			return err
		}
	}
}

func (m *mirror) untilMembersChange(ctx context.Context, etcd *clientv3.Client) error {
	keys := m.client.keys
	for batch := range etcd.Watch(ctx, m.prefix, clientv3.WithPrefix(), clientv3.WithRev(m.at+1)) {
		if err := batch.Err(); err != nil {
			return err
		}
		changed := false
		for _, event := range batch.Events {
			key := string(event.Kv.Key)
			if m.at = event.Kv.ModRevision; event.Type == clientv3.EventTypePut {
				m.put(event.Kv)
			} else {
				delete(m.objects, strings.TrimPrefix(key, keys.objects))
				delete(m.others, key)
			}
			changed = changed || strings.HasPrefix(key, keys.members)
		}
		if changed {
			return nil
		}
	}
	return rpctypes.ErrStopped
}

// members returns a copy of that part alone.
func (m *mirror) members() *mirror {
	return &mirror{client: m.client, prefix: m.client.keys.members, at: m.at, others: maps.Clone(m.others)}
}

// revision returns the store's revision, which is zero if nothing is stored yet,
// or else why this copy cannot be served.
func (m *mirror) revision() (uint64, error) {
	keys := m.client.keys
	if m.others[keys.restoring] != nil {
		return 0, fmt.Errorf("a restore to %s in etcd has not finished: let it end, or run it again", keys.all)
	}
	if m.others[keys.format] == nil && m.others[keys.revision] == nil && len(m.objects) == 0 {
		return 0, nil
	}
	format, formatErr := strconv.Atoi(string(m.others[keys.format].GetValue()))
	revision, revisionErr := strconv.ParseUint(string(m.others[keys.revision].GetValue()), 10, 64)
	switch {
	case formatErr == nil && format > store.Format:
		return 0, fmt.Errorf("%s in etcd has format %d, and this version of Wherry reads up to %d: run the newer version that wrote it", keys.all, format, store.Format)
	case formatErr != nil, revisionErr != nil:
		return 0, m.damaged("its format or revision cannot be read")
	}
	return revision, nil
}

func (m *mirror) damaged(why string) error {
	return fmt.Errorf("%s in etcd is damaged (%s): it was left as it is; bring back a backup under another --etcd-prefix with `wherry restore FILE`", m.client.keys.all, why)
}

// drain is store.Backend's Load. It gives up each record as it goes.
func (m *mirror) drain(each func(store.Record) error) (uint64, error) {
	revision, err := m.revision()
	if err != nil {
		return 0, err
	}
	objects := m.objects
	m.at, m.objects = 0, nil
	for _, name := range slices.Sorted(maps.Keys(objects)) { // the store shares memory between neighbours
		key, ok := store.ParseKey(name)
		if !ok {
			return 0, m.damaged(fmt.Sprintf("%.100q is no object's key", name))
		}
		if err := each(store.Record{Key: key, Value: objects[name]}); err != nil {
			return 0, m.damaged(err.Error())
		}
		delete(objects, name)
	}
	return revision, nil
}

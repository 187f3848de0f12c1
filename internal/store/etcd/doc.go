// Package etcd keeps a store in etcd, where several servers share it.
//
// Under the prefix are these keys:
//
//	data/format            store.Format, in decimal
//	data/revision          the store's revision, written by every commit
//	data/objects/KEY       a record
//	data/restoring         present from a restore's first batch until its last
//	members/servers/LEASE  a Server, in JSON, for as long as its lease lasts
//	members/leader         the same, for the one that leads
//
// Only the leader reads and writes objects for clients, and three things keep
// that linearizable:
//
//   - A server leads once it sees its own leader key in the stream of changes, so
//     its copy holds every commit of the leaders before it.
//   - A commit applies only if the leader key is still its own and the revision is
//     the one that it builds on. So a deposed leader stores nothing, and a commit
//     of unknown outcome can be sent again.
//   - A leader counts its lease from before it asked for the renewal, and stops
//     early, so it has stopped answering before etcd lets another begin.
package etcd

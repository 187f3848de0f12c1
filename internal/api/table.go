package api

import (
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
)

// table returns objects as kubectl prints them. A watch has headers only in its first event.
func (c *Call) table(listMeta metav1.ListMeta, items []kinds.Object, headers bool) (*metav1.Table, error) {
	table := &metav1.Table{ListMeta: listMeta, Rows: make([]metav1.TableRow, len(items))}
	table.SetGroupVersionKind(c.output.as)
	if headers {
		table.ColumnDefinitions = c.Kind.Columns
	}
	include := metav1.IncludeObjectPolicy(c.Query().Get("includeObject"))
	now := c.server.Registry.Clock.Now()
	for i, item := range items {
		row := &table.Rows[i]
		if bookmark := item.GetName() == ""; bookmark {
			row.Cells = make([]any, len(c.Kind.Columns))
		} else {
			row.Cells = c.Kind.Row(item, now)
		}
		switch include {
		case metav1.IncludeNone:
		case metav1.IncludeObject:
			row.Object.Object = c.Kind.Named(item)
		case metav1.IncludeMetadata, "":
			row.Object.Object = c.metadataOf(item)
		default:
			return nil, apierrors.NewBadRequest(fmt.Sprintf("unrecognized includeObject value: %q", include))
		}
	}
	return table, nil
}

// Package imageapi is what the image commands and a server say to each other.
//
// A push asks for a Plan, uploads and unpacks each layer that the plan lists, and commits. Each
// step can be repeated, so after any cut the client asks for a plan again. An image goes by the
// digest of its configuration, and a layer by that of its uncompressed tar, both in hexadecimal.
package imageapi

import "time"

// The routes. All but the first two take the parameter "name".
const (
	// PlatformsPath gives any known user the nodes' architectures, the commonest first.
	PlatformsPath = "/wherry/images/platforms"
	// Path gives a list of Rows. A DELETE removes a name, and a POST to PrunePath gives the Rows that it has removed.
	Path      = "/wherry/images"
	PrunePath = "/wherry/images/prune"

	// PlanPath is posted an image's configuration, and gives a Plan.
	PlanPath = "/wherry/images/plan"
	// UploadPath is put a gzipped piece of a "layer" from an "offset" in it, for a "node".
	UploadPath = "/wherry/images/upload"
	// UnpackPath has the "node" check the whole "layer", and unpack it.
	UnpackPath = "/wherry/images/unpack"
	// CommitPath is posted the configuration again, for the "node". It gives the image its name, and answers with a Commit.
	CommitPath = "/wherry/images/commit"

	// ContentsPath gives an image's Contents, and LayerPath a "layer" of it, gzipped.
	ContentsPath = "/wherry/images/contents"
	LayerPath    = "/wherry/images/layer"

	// Header is in every answer of these routes. Another server's refusal lacks it.
	Header = "Wherry-Images"
)

// The rights. A rule's resourceNames are repositories, as in docker.io/library/web.
const (
	Group    = "wherry"
	Resource = "images"
	// PusherRole is the built-in ClusterRole that may push.
	PusherRole = "image-pusher"
)

// The limits that docs/images.md states.
const (
	MaxLayers      = 127 // what Docker can build, and what fits a mount's options
	MaxLayerBytes  = 32 << 30
	MaxConfigBytes = 1 << 20
	// MaxPieceBytes bounds one upload, before compression.
	MaxPieceBytes = 16 << 20
)

// Plan says what a push has yet to send.
type Plan struct {
	// Node is to get the layers. It is empty if the nodes are simulated, and need none.
	Node    string  `json:"node,omitempty"`
	Missing []Layer `json:"missing,omitempty"`
}

// Layer is a layer with its size, or with how much of it has arrived.
type Layer struct {
	Digest string `json:"digest"`
	Size   int64  `json:"size"`
}

// Commit is the outcome of a push.
type Commit struct {
	// Pods and Kept count the pods and the revisions that go on with what the name stood for before.
	Pods     int      `json:"pods,omitempty"`
	Kept     int      `json:"kept,omitempty"`
	Warnings []string `json:"warnings,omitempty"`
}

// Contents is what an image consists of.
type Contents struct {
	Config []byte  `json:"config"`
	Layers []Layer `json:"layers"`
}

// Row is one name of an image.
type Row struct {
	Name   string    `json:"name"`
	ID     string    `json:"id"`
	Size   int64     `json:"size"`
	Source string    `json:"source"`
	Added  time.Time `json:"added"`
	Nodes  []string  `json:"nodes,omitempty"`
}

// The sources of a Row.
const (
	Pulled = "pulled"
	Loaded = "loaded"
	Pushed = "pushed"
	// Kept is what a pushed name stood for before, and a revision still needs.
	Kept = "kept"
)

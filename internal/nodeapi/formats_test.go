package nodeapi

import (
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/formattest"
	"github.com/wherry-k8s/wherry/internal/base/imageapi"
	"github.com/wherry-k8s/wherry/internal/base/logapi"
	"github.com/wherry-k8s/wherry/internal/base/traffic"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/nodeapi/policy"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
)

func TestReleasedFormats(t *testing.T) {
	share := map[string]any{}
	for key, record := range (&policy.Share{Pods: map[types.UID]policy.Isolation{"uid": {}}}).Records() {
		share[key.String()] = record.BinaryData
	}
	formattest.Check(t, map[string]any{
		"Invitation": new(Invitation), "Application": new(Application), "Admission": new(Admission), "Message": new(Message),
		"Signal": new(Signal), "Activity": new(Activity), "Stats": new(Stats), "Destination": new(Destination),
		"BackupRequest": new(BackupRequest), "ImageCall": new(ImageCall), "Stock": new(Stock), "ImageRow": new(imageapi.Row),
		"LoggedRun": new(logapi.Run), "Counts": new(traffic.Counts),

		"AuthorityPath": AuthorityPath, "InvitationPath": InvitationPath, "JoinPath": JoinPath, "FeedPath": FeedPath,
		"RegisterPath": RegisterPath, "EventPath": EventPath, "DrainPath": DrainPath, "AnswerPath": AnswerPath,
		"SignalsPath": SignalsPath, "ContentPath": ContentPath, "PrunePath": PrunePath,
		"TunnelProtocol": TunnelProtocol, "PodMetricsPath": PodMetricsPath, "NodeMetricsPath": NodeMetricsPath, "TrafficPath": TrafficPath,
		"StatsPath": StatsPath, "ActivityPath": ActivityPath, "WithPorts": WithPorts, "DialPath": DialPath, "ImagesPath": ImagesPath,
		"BackupPath": BackupPath, "RestorePath": RestorePath, "RunsPath": logapi.RunsPath,
		"NodeParam": logapi.NodeParam, "UIDParam": logapi.UIDParam, "AttemptParam": logapi.AttemptParam,

		"Pulse": Pulse, "Revoked": Revoked, "Manager": Manager, "ClusterRange": ClusterRange(), "RepeatInterval": RepeatInterval,
		"Heartbeat": Heartbeat, "Traffic": Traffic, "Usage": Usage, "Requests": Requests,
		"PodSubject": traffic.Pod("shop", "web"), "ServiceSubject": traffic.Service("shop", "web"),
		"TakeStock": TakeStock, "SendContent": SendContent, "UploadLayer": UploadLayer, "UnpackLayer": UnpackLayer,
		"InstallImage": InstallImage, "RetainImages": RetainImages, "ListImages": ListImages, "FindImage": FindImage,
		"RemoveImage": RemoveImage,

		// These travel inside the objects of a feed.
		"Share": new(policy.Share), "ShareRecords": share, "Split": new(objects.Split),
		"Tag": new(lookup.Tag), "TagKey": lookup.TagKey("docker.io/library/web:v1").String(),
		"NodeKey": names.NodeKey, "LocalNode": names.LocalNode, "VolumeRoot": names.VolumeRoot, "VolumeNode": names.VolumeNode,
		"VolumeUsed": names.VolumeUsed, "DirectoryFinalizer": names.DirectoryFinalizer, "EnforcesPolicies": names.EnforcesPolicies,
		"Splits": names.Splits, "MaySleep": names.MaySleep, "Asleep": names.Asleep, "HostOrder": names.HostOrder,
		"GatewayService": names.GatewayService,
	})
}

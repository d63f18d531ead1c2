{{- /* Values that the schema accepts and that would fail later. This renders nothing. */}}

{{- /* A quantity as a number. */}}
{{- define "gpuslice.number" -}}
{{- $units := dict "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 "E" 1e18 }}
{{- range $power, $unit := list "Ki" "Mi" "Gi" "Ti" "Pi" "Ei" }}
{{- $factor := 1024.0 }}
{{- range until $power }}{{ $factor = mulf $factor 1024 }}{{ end }}
{{- $_ := set $units $unit $factor }}
{{- end }}
{{- $unit := regexFind "[a-zA-Z]+$" (toString .) }}
{{- mulf (trimSuffix $unit (toString .) | float64) (get $units $unit | default 1) }}
{{- end }}

{{- range $part := list "node" "controller" "scheduler" "sidecar" "engine" }}
{{- $resources := (get $.Values $part).resources }}
{{- range $name, $request := $resources.requests }}
{{- $limit := get ($resources.limits | default dict) $name }}
{{- if and $limit (gt (include "gpuslice.number" $request | float64) (include "gpuslice.number" $limit | float64)) }}
{{- fail (printf "%s.resources.requests.%s is %v, above its limit of %v: raise the limit too" $part $name $request $limit) }}
{{- end }}
{{- end }}
{{- end }}

{{- range $name := list "gpuSize" "cardSize" }}
{{- with get $.Values.translate $name }}
{{- if lt (include "gpuslice.size" . | include "gpuslice.number" | float64) (include "gpuslice.number" "528Mi" | float64) }}
{{- fail (printf "translate.%s is %s, and one CUDA context takes up to 528Mi" $name .) }}
{{- end }}
{{- end }}
{{- end }}

{{- /* Running pods hold a number of slices, which another size would turn into another budget. */}}
{{- $size := include "gpuslice.size" .Values.sliceSize }}
{{- range dig "spec" "template" "spec" "containers" list (lookup "apps/v1" "DaemonSet" .Release.Namespace "gpuslice-node") }}
{{- range .args }}
{{- $old := trimPrefix "--slice-size=" . }}
{{- if and (ne $old .) (ne (include "gpuslice.number" $old) (include "gpuslice.number" $size)) }}
{{- range $pod := (lookup "v1" "Pod" "" "").items }}
{{- range $pod.spec.initContainers }}
{{- if and (dig "resources" "limits" "gpuslice.io/slices" "" .) (not (has $pod.status.phase (list "Succeeded" "Failed"))) }}
{{- fail (printf "sliceSize cannot change from %s to %s while pods hold slices, as %s/%s does: delete them first" $old $size $pod.metadata.namespace $pod.metadata.name) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

-- Argo CD's health check for every kind of holdfast.dev. It gives this script the resource as `obj`.
local status = obj.status or {}
local conditions = {}
for _, condition in ipairs(status.conditions or {}) do
  conditions[condition.type] = condition
end

local function is(name, value)
  return conditions[name] ~= nil and conditions[name].status == value
end

local function because(name, ...)
  for _, reason in ipairs({ ... }) do
    if conditions[name] ~= nil and conditions[name].reason == reason then
      return true
    end
  end
  return false
end

local function health(verdict, name)
  return { status = verdict, message = conditions[name] and conditions[name].message or "" }
end

if status.observedGeneration ~= obj.metadata.generation then
  return { status = "Progressing", message = "the operator has not seen the latest spec" }
end

if obj.kind == "Backup" or obj.kind == "Restore" then
  if status.phase == "Failed" then
    return health("Degraded", "Completed")
  elseif status.phase ~= "Completed" then
    return health("Progressing", "Completed")
  elseif is("Verified", "False") then
    return health("Degraded", "Verified")
  elseif obj.spec.verify and not is("Verified", "True") then
    return health("Progressing", "Verified")
  end
  return health("Healthy", "Completed")
end

if obj.kind == "SnapshotController" then
  if is("Degraded", "True") then
    return health("Degraded", "Degraded")
  elseif is("Progressing", "True") then
    return health("Progressing", "Progressing")
  elseif is("Available", "True") then
    return health("Healthy", "Available")
  end
  return health(obj.spec.managementState == "Managed" and "Degraded" or "Suspended", "Available")
end

if obj.kind == "Repository" or obj.kind == "BackupSchedule" then
  if obj.spec.suspend then
    return health("Suspended", "Ready")
  end
  for _, name in ipairs({ "Completed", "Verified" }) do
    if is(name, "False") then
      return health("Degraded", name)
    end
  end
  if is("Ready", "True") then
    return health("Healthy", "Ready")
  end
  local waits = because("Ready", "Checking", "ServerNotReady", "WaitingForBackup", "WaitingForDatabase", "WaitingForRepository")
  return health(waits and "Progressing" or "Degraded", "Ready")
end

-- A change stays under way for ever while a pod cannot get its image, or keeps exiting.
-- Argo CD withholds the string library, so the start of a text is found by comparing.
local stuck = false
for _, instance in ipairs(status.instances or {}) do
  for _, start in ipairs({ "Err", "ImagePullBackOff", "InvalidImageName", "CreateContainer", "it keeps exiting" }) do
    stuck = stuck or (instance.state >= start and instance.state < start .. "~")
  end
end

if because("Progressing", "Paused", "Hibernated") then
  return health("Suspended", "Progressing")
elseif stuck or because("Healthy", "CreationFailed") then
  return health("Degraded", "Healthy")
elseif conditions.Following ~= nil and because("Healthy", "Standby") then
  return health(is("Following", "True") and "Healthy" or "Degraded", "Following")
elseif is("Progressing", "True") or because("Progressing", "WaitingForBackup", "WaitingForRepository", "Surveying") then
  return health("Progressing", "Progressing")
elseif not is("Healthy", "True") then
  return health("Degraded", "Healthy")
elseif because("Progressing", "UpToDate", "WaitingForWindow", "WaitingForClients", "TeamsUnavailable") then
  return health("Healthy", "Progressing")
end
return health("Degraded", "Progressing")
